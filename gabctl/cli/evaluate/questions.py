"""`--answers`: reading the questions, and the figures and examples of a model's answers."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from gabctl.cli import output
from gabctl.cli.evaluate.training_data import seen_in_training
from gabctl.data import Reading, read_conversations
from gabctl.files import write_whole
from gabctl.formats import LoadedModel
from gabctl.infer.answers.asking import Answer, Question, answer_all
from gabctl.infer.answers.breakdown import confusion, field_scores
from gabctl.infer.answers.matching import Match, check_expected, json_fields, matches, natural_rule
from gabctl.infer.conversation import require_chat
from gabctl.infer.engine import Engine
from gabctl.infer.estimates import Ratio
from gabctl.infer.settings import PARALLEL, settings_for

MISSES_SHOWN = 5


class Marks(NamedTuple):
    """How one model answered."""

    ratios: dict[str, Ratio]
    figures: dict[str, Any]
    examples: list[dict[str, Any]]


class Quiz:
    """Without a `rule`, answers must be exact, and numbers or JSON get a second score by their own rule."""

    def __init__(
        self, file: str, reading: Reading, rule: Match | None, chosen: dict[str, Any], think: bool | None
    ) -> None:
        """`chosen` has the limit and any constraint, for `settings_for`."""
        self._questions = [Question.of(chat) for chat in read_conversations([file], reading)]
        self._chosen, self._think = chosen, think
        expected = [question.expected.content for question in self._questions]
        self._rule: Match = rule or "exact"
        self._natural = rule or natural_rule(expected)
        check_expected(self._rule, expected, file)

    def mark(self, model: LoadedModel) -> Marks:
        require_chat(model.vocabulary, model.path, "Leave out --answers.")
        seen = seen_in_training(model.path, [question.text for question in self._questions])
        engine = Engine(model.transformer, model.vocabulary, PARALLEL)
        settings = settings_for(model, {"temperature": 0, "repetition_penalty": 1} | self._chosen)
        with output.progress("Answering", len(self._questions), "questions") as advance:
            answers = answer_all(engine, self._questions, settings, think=self._think, advance=advance)
        if unasked := [number for number, answer in enumerate(answers, 1) if answer.text is None]:
            output.warn(
                f"too long for the context, and counted as wrong: {len(unasked):,}, from question {unasked[0]}."
            )

        right, natural = (_judged(answers, rule) for rule in (self._rule, self._natural))
        ratios = {"exact_match": _share(right)}
        if self._natural != self._rule:
            ratios[f"{self._natural}_match"] = _share(natural)
        if seen and any(seen) and not all(seen):
            ratios["unseen_match"] = Ratio(np.array(right) * ~np.array(seen), 1.0 - np.array(seen))
        examples = [_example(answer, correct) for answer, correct in zip(answers, right, strict=True)]
        # A miss by both rules says more than one that differs only in form.
        misses = sorted((index for index, correct in enumerate(right) if not correct), key=natural.__getitem__)
        figures: dict[str, Any] = {
            "match": self._rule,
            "correct": sum(right),
            "questions": len(right),
            "cut_off": sum(answer.cut_off for answer in answers),
            "seen_in_training": None if seen is None else sum(seen),
            "misses": [examples[index] for index in misses[:MISSES_SHOWN]],
        }
        if self._natural == "json" or natural_rule([answer.expected for answer in answers]) == "json":
            ratios["valid_json"] = _share([json_fields(answer.text or "") is not None for answer in answers])
            figures["fields"] = field_scores(answers)
        elif table := confusion(answers, self._rule):
            figures["confusion"] = table
        return Marks(ratios, figures, examples)


def _judged(answers: list[Answer], rule: Match) -> list[bool]:
    return [answer.text is not None and matches(rule, answer.text, answer.expected) for answer in answers]


def _share(flags: list[bool]) -> Ratio:
    return Ratio(np.array(flags, float), np.ones(len(flags)))


def _example(answer: Answer, correct: bool) -> dict[str, Any]:
    example = {"question": answer.question, "expected": answer.expected, "answer": answer.text, "correct": correct}
    return example if answer.thinking is None else example | {"thinking": answer.thinking}


def write_examples(path: Path, by_model: list[tuple[str, Marks]]) -> None:
    with write_whole(path) as file:
        for name, marks in by_model:
            named = {"model": name} if len(by_model) > 1 else {}
            file.write(msgspec.json.Encoder().encode_lines([named | example for example in marks.examples]))
