"""`--schema` and `--choices`"""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import gabctl as package
from gabctl.errors import InputError
from gabctl.formats import load_model
from gabctl.infer.constraints import Constraint, json_rule
from gabctl.infer.one_shot import UnfinishedError
from gabctl.infer.reply import Reply
from gabctl.infer.settings import Settings
from tests.conftest import FIXTURES
from tests.infer import models
from tests.infer.schemas import INTEGER, NUMBER, SCHEMAS, listing, record, sample_and_validate, text, validate
from tests.infer.test_answers import expecting
from tests.infer.test_engine import engine_for, finish, prompts
from tests.infer.test_generate import lines

MOE, WIKI = FIXTURES / "tiny-moe", FIXTURES / "tiny-wikigpt"
WILD = Settings(seed=0, top_k=0, top_p=1, temperature=2, max_tokens=64)


def saved(schema):
    Path("schema.json").write_text(json.dumps(schema, indent=2), "utf-8-sig", newline="\r\n")
    return "--schema", "schema.json"


@pytest.mark.parametrize(
    ("kind", "think"), [("gab", None), ("gab", True), ("thinking", None), ("bracketed", None), ("base", None)]
)
def test_a_random_models_replies_all_validate(tmp_path, kind, think):
    path = models.chaotic(tmp_path / "m.safetensors", 256) if kind == "gab" else models.open_model(tmp_path / "m", kind)
    replies = sample_and_validate(load_model(path), 2 * len(SCHEMAS), WILD, think)
    assert {reply.finish for reply in replies} == {"stop", "length"}
    assert not think or all(reply.thinking is not None for reply in replies)


def test_a_constrained_reply_is_the_same_in_a_batch_and_leaves_free_ones_alone(tmp_path, backend):
    model = load_model(models.chaotic(tmp_path / "m.safetensors", 256))
    free = Settings(seed=1, max_tokens=20, repetition_penalty=1.2)
    held = replace(free, constraint=Constraint.json(model.vocabulary, SCHEMAS[1]), max_tokens=26)
    asked = list(zip(prompts(5, 9, 3), [free, held, free], strict=True))
    together = list(engine_for(model, 3).finish_all(Reply(model.vocabulary, *one) for one in asked))
    assert [reply.tokens for reply in together] == [finish(engine_for(model), *one).tokens for one in asked]
    validate(together[1].text, SCHEMAS[1])


def test_every_command_takes_a_schema_and_choices(gabctl, tmp_path):
    path, schema = models.chaotic(tmp_path / "m.safetensors", 256), record(ok={"type": "boolean"})
    ways = [
        lambda *flags, **_: gabctl("generate", "Hi", "-m", path, *flags).text,
        lambda *flags, **_: lines(gabctl("generate", "--chat", "--prompts", "-", "-m", path, *flags, stdin="A"))[0][
            "text"
        ],
        lambda *flags, **_: gabctl("chat", "-m", path, "--think", "--think-budget", 9, *flags, stdin="Hi").text,
        lambda *flags, **_: gabctl(*expecting("?"), "-m", path, *flags, "--json").json["misses"][0]["answer"],
        lambda *_, **given: package.load(path).chat("Hi", **given),
    ]
    choices = ["red", "red, mostly", "<|end|>"]
    for way in ways:
        validate(way(*saved(schema), schema=schema), schema)
        assert way("--choices", 'red, "red, mostly",<|end|>', choices=choices).removesuffix("\n") in choices


@pytest.mark.parametrize(
    ("chain", "schema", "answer"),
    [
        ([b'{"a":"', b"la", b"la"], record(a=text(), b=INTEGER), '{"a":"lalalalalalalalalalalala'),
        ([b"[", b"1", b",", b"1"], listing(INTEGER), "[1,1,1,1,1,1,1,1,1,1,1,1,1,1,1"),
        ([b"[", b"["], listing({}), "[" * 15),
    ],
)
def test_an_answer_that_runs_on_is_closed_in_time_and_pointed_out(gabctl, tmp_path, backend, chain, schema, answer):
    model = models.scripted(tmp_path / "m.safetensors", [["<|assistant|>", *chain]])
    result = gabctl("chat", "-m", model, *saved(schema), "--max-tokens", 32, "--temperature", 0, "--json", stdin="Hi")
    validate(result.json["text"], schema)
    assert result.json["text"].startswith(answer) and result.json["finish_reason"] == "length"
    assert "--max-tokens" in result.stderr


def test_an_answer_that_was_closed_for_the_model_is_an_error_where_no_finish_reason_shows(gabctl, tmp_path):
    chains = [["<|assistant|>", b'"', b"la", b"la"], [b"?", b'"ok"']]
    path, settings = models.scripted(tmp_path / "m.safetensors", chains), {"temperature": 0, "max_tokens": 9}
    for command in ["chat"], ["generate", "--chat"]:
        flags = *saved(text()), "--temperature", 0, "--max-tokens", 9
        assert "--max-tokens" in gabctl(*command, "-m", path, *flags, stdin="Hi", status=2).stderr
    with pytest.raises(UnfinishedError) as raised:
        package.load(path).generate(["<|assistant|>", "?"], schema=text(), **settings)
    assert raised.value.texts == [None, '"ok"']


def test_neither_digits_nor_white_space_go_on_for_ever(tmp_path):
    for chain in [b"[", b"7", b"7"], [b"[", b"\n", b" ", b" "]:
        model = package.load(models.scripted(tmp_path / "m.safetensors", [["<|assistant|>", *chain]]))
        answer = model.chat("Hi", schema=listing(INTEGER, maxItems=1), temperature=0, logit_bias={ord("]"): 1})
        assert 30 < len(answer) < 50 and answer.endswith("]")


def test_a_long_number_that_the_model_means_is_left_whole(tmp_path):
    for parts in [b"6.5e-", b"12", b"3"], [b"1234567890", b"0987654321", b"55"]:
        model = package.load(models.scripted(tmp_path / "m.safetensors", [["<|assistant|>", *parts, "<|end|>"]]))
        assert model.chat("Hi", schema=NUMBER, temperature=0) == b"".join(parts).decode()


def test_digits_in_a_string_or_in_free_text_are_not_limited(tmp_path):
    model = load_model(models.scripted(tmp_path / "m.safetensors", [[b'"', b"7", b"7"]]))
    for grammar in f"start: {json_rule(text(pattern='^[0-9]*$'))}", "start: /.*/":
        settings = Settings(temperature=0, max_tokens=60, constraint=Constraint(model.vocabulary, grammar))
        assert "7" * 50 in finish(engine_for(model), [ord("7")], settings).text


def test_a_limit_below_the_shortest_answer_cuts_it_off(gabctl):
    result = gabctl("generate", "Hi", "-m", MOE, *saved(SCHEMAS[1]), "--max-tokens", 3, "--json")
    assert (len(result.json["token_ids"]), result.json["finish_reason"]) == (3, "length")
    assert "cut off" in result.stderr


def test_a_reply_that_would_end_inside_its_trace_still_answers(tmp_path):
    model = package.load(models.scripted(tmp_path / "m.safetensors", [["<|assistant|>", "<think>", b"Hm.", "<|end|>"]]))
    assert model.chat("Hi", choices=["a", "b"], temperature=0) in ("a", "b")


def test_white_space_leads_only_where_the_model_expects_it_and_is_not_shown(tmp_path):
    chains = [["<|assistant|>", b" no"], [b":", b" no"]]
    model = package.load(models.scripted(tmp_path / "m.safetensors", chains))
    settings = {"choices": ["yes", "no"], "temperature": 0, "logit_bias": {ord("y"): 1}}
    assert (model.generate("Well:", **settings), model.chat("Well?", **settings)) == ("no", "yes")


def test_a_grammar_may_hold_markers_and_free_text(tmp_path):
    model = load_model(models.chaotic(tmp_path / "m.safetensors", 256))
    vocabulary, marker = model.vocabulary, model.vocabulary.marker("<|user|>")
    call = Constraint(vocabulary, f'start: <[{marker}]> "f" arguments <[{marker}]>\narguments: {json_rule(SCHEMAS[1])}')
    before, arguments, after = finish(engine_for(model), [1], replace(WILD, constraint=call)).text.split("<|user|>")
    assert (before, arguments[0], after) == ("", "f", "")
    validate(arguments[1:], SCHEMAS[1])
    free = finish(
        engine_for(model), [1], replace(WILD, constraint=Constraint(vocabulary, "start: /[a-z]*/"), max_tokens=5)
    )
    assert (len(free.tokens), free.finish) == (5, "length")


def nested(levels, inner=NUMBER):
    return listing(nested(levels - 1, inner)) if levels else inner


def chained(count):
    """Thousands of levels deep, which would overflow llguidance's stack."""
    parts = {str(n): nested(50, {"$ref": f"#/$defs/{(n + 1) % count}"}) for n in range(count)}
    return {"$defs": parts, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (record(a=listing(NUMBER, uniqueItems=True)), "'uniqueItems', at #/properties/a,"),
        ({"$defs": {"unused": {"not": {}}}}, "'not'"),
        (text(maxlength=3), "Did you mean maxLength?"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"oneOf": [text(), text(minLength=2)]}, "oneOf"),
        (text(format="colour"), "colour"),
        (text(pattern="(?=a)"), "look-ahead"),
        (text(pattern="a" * 400 + "("), "unclosed group"),
        (text(minLength=5, maxLength=2), "minLength"),
        ({"$ref": "other.json"}, "other.json"),
        (nested(70), "64 levels"),
        ({"enum": list(range(50_000))}, "too large"),
        (record(**dict.fromkeys(map(str, range(501)), NUMBER)), "501 properties"),
        ({"allOf": [{"required": list(map(str, range(3000)))}] * 2}, "6,000 entries under required"),
        ({"patternProperties": {f"^{n}$": {} for n in range(51)}}, "51 entries"),
        (chained(100), "references could nest"),
        ([], "must hold a JSON schema"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_its_cause(gabctl, schema, message):
    assert message in gabctl("generate", "Hi", "-m", MOE, *saved(schema), status=2).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--choices", "a,,b"], "empty"),
        (["--choices", "a", "--stop", "b"], "stop string"),
        (["--choices", "a", "--schema", "schema.json"], "one of them"),
        (["--schema", '{"type": "object"}'], "name of a file"),
        (["--schema", "missing.json"], "missing.json"),
        (["--schema", __file__], "as JSON"),
    ],
)
def test_flags_that_make_no_constraint_are_refused(gabctl, flags, message):
    saved({})
    assert message in gabctl("generate", "Hi", "-m", MOE, *flags, status=2).stderr


def test_an_answer_that_cannot_go_on_is_an_error_and_spares_its_batch():
    model = package.load(WIKI)
    vocabulary = model.loaded.vocabulary
    stuck = Settings(constraint=Constraint(vocabulary, 'start: "r" /[河川]/'), max_tokens=5)
    replies = [Reply(vocabulary, [1], settings) for settings in (stuck, Settings(max_tokens=5))]
    failed, free = engine_for(model.loaded, 2).finish_all(replies)
    assert failed.error and (failed.text, failed.finish, len(free.tokens)) == ("r", "length", 5)
    with pytest.raises(InputError, match="could not be held"):
        model.generate("The ", constraint=stuck.constraint)


def test_a_character_model_chooses_among_what_it_can_write():
    model = package.load(WIKI)
    assert model.generate("The ", choices=["river", "delta"]) in ("river", "delta")
    with pytest.raises(InputError, match="河"):
        model.generate("The ", choices=["河"])
