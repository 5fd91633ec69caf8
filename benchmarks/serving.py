"""What speculation gives, and what a schema, the terminal and the server cost. Each is gabctl beside itself."""

import time
from collections.abc import Iterator
from functools import partial
from itertools import count, cycle

from benchmarks.clients import Server, Terminal, Timed
from benchmarks.corpora import prose
from benchmarks.harness import Contender, Figure, Measure, Row, Sample, warmed
from benchmarks.open_models import SMOLLM2_135M, TRAINED, OpenModel
from gabctl import ops
lazy from gabctl.formats import load_model
lazy from gabctl.infer.engine import Engine
lazy from gabctl.infer.one_shot import reply_to
lazy from gabctl.infer.question_files import chat_of
lazy from gabctl.infer.settings import settings_for

_REPLY = 96  # tokens
_EARLIER_ANSWER = "The king has gone down to the river, and he will not come back before the night is over. " * 3
_TOPICS = "a lighthouse keeper", "a lost dog", "a winter market", "an old piano", "a long train journey", "a baker"
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "job": {"enum": ["baker", "nurse", "pilot"]},
    },
    "required": ["name", "age", "job"],
    "additionalProperties": False,
}
_PEOPLE = {
    "type": "object",
    "properties": {"people": {"type": "array", "items": _PERSON, "minItems": 3}},
    "required": ["people"],
    "additionalProperties": False,
}


def _stories() -> Iterator[str]:
    return (f"Write a long story about {topic}." for topic in cycle(_TOPICS))


def _edits() -> Iterator[str]:
    paragraphs = (line for line in prose().read_text("utf-8").splitlines() if len(line) > 450 and "Debian" in line)
    return (f'Repeat this text exactly, but write "Acme" for "Debian".\n\n{text}' for text in cycle(paragraphs))


def replies(model: OpenModel, *options: str) -> Measure:
    """An edit is greedy, as a program would ask for it. A story is sampled, since a greedy one soon repeats itself."""
    server, edits, stories, seeds = Server(model.rounded("q8"), *options), _edits(), _stories(), count()

    def measure() -> Sample:
        edit = server.chat([next(edits)], _REPLY, temperature=0)
        return {"copying": edit.rate, "new": server.chat([next(stories)], _REPLY, seed=next(seeds)).rate}

    return warmed(measure)


def json_replies(model: OpenModel, constrained: bool) -> Measure:
    server, seeds = Server(model.rounded("q8"), "--no-speculate"), count()
    schema = {"type": "json_schema", "json_schema": {"name": "people", "schema": _PEOPLE, "strict": True}}
    fields = {"response_format": schema} if constrained else {}
    question = "Invent ten people. Give each one's name, age and job as JSON."
    return warmed(lambda: server.chat([question], _REPLY, seed=next(seeds), **fields).rate)


def bare_engine(model: OpenModel) -> Measure:
    ops.use_device("cpu")
    loaded, stories = load_model(model.rounded("q8")), _stories()
    engine = Engine(loaded.transformer, loaded.vocabulary)
    settings = settings_for(loaded, {"max_tokens": _REPLY, "seed": 0}, chat=True)

    def measure() -> float:
        engine.start(reply := reply_to(engine, chat_of(next(stories), ""), settings, think=None))
        engine.step()
        first = time.perf_counter()
        while engine.busy:
            engine.step()
        return Timed(first, first, time.perf_counter(), len(reply.tokens)).rate

    return warmed(measure)


def chat_decoding(model: OpenModel) -> Measure:
    terminal, stories = Terminal(model.rounded("q8"), "--max-tokens", _REPLY, "--seed", 0), _stories()
    return warmed(lambda: terminal.ask(next(stories), "/reset").rate)


def serve_decoding(model: OpenModel) -> Measure:
    server, stories = Server(model.rounded("q8")), _stories()
    return warmed(lambda: server.chat([next(stories)], _REPLY, seed=0).rate)


def chat_tenth_turn(model: OpenModel) -> Measure:
    terminal, stories = Terminal(model.rounded("q8"), "--max-tokens", _REPLY), _stories()
    for _ in range(9):
        terminal.ask(next(stories))
    return lambda: terminal.ask(next(stories), "/undo").wait


def serve_tenth_turn(model: OpenModel) -> Measure:
    """The worst case: the last answer comes back changed, so it is read again with the new question."""
    server, stories = Server(model.rounded("q8")), _stories()
    texts = [text for _ in range(9) for text in (next(stories), _EARLIER_ANSWER)]
    server.chat(texts[:-1], 1)
    numbers = count()
    return warmed(lambda: server.chat([*texts[:-1], f"{next(numbers)}. {texts[-1]}", next(stories)], 1).wait)


def _write_files(model: OpenModel) -> None:
    prose()
    model.rounded("q8")


def _speculation_row(model: OpenModel) -> Row:
    figures = [
        Figure(f"{model.title}, 8 bits: a reply that copies its prompt", "tokens/s", 2, quantity="copying"),
        Figure(f"{model.title}, 8 bits: a reply that does not", "tokens/s", 0.97, quantity="new"),
    ]
    plain = Contender("without speculation", partial(replies, model, "--no-speculate"))
    ours = Contender("gabctl", partial(replies, model))
    return Row(f"speculate-{model.name}", figures, ours, [plain], partial(_write_files, model))


def rows() -> list[Row]:
    model = SMOLLM2_135M  # the fastest, so that any other cost shows most
    title, setup = f"{model.title}, 8 bits", partial(_write_files, model)
    bare = [Contender("the bare engine", partial(bare_engine, model))]
    table = [
        *map(_speculation_row, TRAINED),
        Row(
            "constrained",
            [Figure(f"{title}: decode under a JSON schema", "tokens/s", share=0.9)],
            Contender("gabctl", partial(json_replies, model, True)),
            [Contender("free decoding", partial(json_replies, model, False))],
            setup,
            rounds=9,
        ),
    ]
    fronts = ("chat", chat_decoding, chat_tenth_turn), ("serve", serve_decoding, serve_tenth_turn)
    for name, decoding, tenth_turn in fronts:
        rate = Figure(f"{title}: decode in `{name}`", "tokens/s", share=0.95)
        wait = Figure(f"{title}: the tenth turn's first token in `{name}`", "s", limit=0.15)
        table += [
            Row(f"{name}-decode", [rate], Contender("gabctl", partial(decoding, model)), bare, setup, rounds=9),
            Row(f"{name}-tenth-turn", [wait], Contender("gabctl", partial(tenth_turn, model)), setup=setup),
        ]
    return table
