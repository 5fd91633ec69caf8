"""Varied schemas, and sampling replies to them."""

import json
from dataclasses import replace
from itertools import cycle, islice

from jsonschema import Draft202012Validator

from gabctl.infer.constraints import Constraint
from gabctl.infer.engine import Engine
from gabctl.infer.one_shot import reply_to
from gabctl.tokenizer import Chat, Message


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def text(**rules):
    return {"type": "string", **rules}


def listing(items, **rules):
    return {"type": "array", "items": items, **rules}


INTEGER, NUMBER = {"type": "integer"}, {"type": "number"}
SCHEMAS = [
    {"type": "object"},
    record(name=text(), age=INTEGER | {"minimum": 0, "maximum": 120}),
    record(label={"enum": ["yes", "no", "não sei", 3, None]}, sure={"type": "boolean"}),
    record(tags=listing(text(maxLength=6), minItems=2, maxItems=4)),
    record(a=record(b=record(c=NUMBER)), d={"const": "<|end|>"}),
    record(day=text(format="date"), to=text(format="email")),
    record(code=text(pattern="^[A-Z]{2}-[0-9]{3}$"), site=text(pattern=r"\.org$")),
    record(value={"anyOf": [INTEGER, text(minLength=3), {"type": "null"}]}),
    record(n=INTEGER | {"multipleOf": 7, "exclusiveMinimum": 100}, x=NUMBER | {"minimum": -1, "maximum": 1}),
    {"$defs": {"node": record(v=INTEGER, next=listing({"$ref": "#/$defs/node"}))}, "$ref": "#/$defs/node"},
    {"oneOf": [record(kind={"const": "a"}, x=INTEGER), record(kind={"const": "b"}, y=text())]},
    {"allOf": [record(a=INTEGER), record(b=text())]},
    {"type": "object", "properties": {"名": text(), 'q"': NUMBER}},
    {"type": "object", "additionalProperties": INTEGER, "minProperties": 1},
    {"type": "array", "prefixItems": [INTEGER, text()], "items": False, "minItems": 2},
    listing(record(id=INTEGER, ok={"type": "boolean"})),
    listing(NUMBER),
    text(),
    NUMBER,
    {},
]


def validate(answer, schema):
    Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER).validate(json.loads(answer))


def sample_and_validate(model, count, settings, think=None):
    """Sample replies to all the schemas in one batch, and return them once each has been found valid."""
    engine, chat = Engine(model.transformer, model.vocabulary, 16), Chat([Message("user", "Write some JSON.")])
    constraints = [Constraint.json(model.vocabulary, schema) for schema in SCHEMAS]
    asked = (
        reply_to(engine, chat, replace(settings, constraint=constraint), think=think, variant=number)
        for number, constraint in enumerate(islice(cycle(constraints), count))
    )
    replies = list(engine.finish_all(asked))
    for reply, schema in zip(replies, cycle(SCHEMAS)):
        validate(reply.text, schema)
        assert len(reply.tokens) <= settings.max_tokens
    return replies
