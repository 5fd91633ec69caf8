"""Where a model goes wrong: which classes it confuses, and which fields of JSON it misses."""

from collections import Counter
from collections.abc import Sequence

from gabctl.infer.answers.asking import Answer
from gabctl.infer.answers.matching import Match, json_fields, matches

MOST_CLASSES = 20
LONGEST_CLASS = 60  # characters
OTHER = "(other)"


def confusion(answers: Sequence[Answer], rule: Match) -> dict[str, dict[str, int]] | None:
    """How often each expected class got each class as its answer. None unless a few short answers keep coming up."""
    classes = sorted({answer.expected for answer in answers})
    if not 1 < len(classes) <= min(MOST_CLASSES, len(answers) - 1) or max(map(len, classes)) > LONGEST_CLASS:
        return None
    table = {name: dict.fromkeys([*classes, OTHER], 0) for name in classes}
    for answer in answers:
        said = (name for name in [answer.expected, *classes] if matches(rule, answer.text or "", name))
        table[answer.expected][next(said, OTHER)] += 1
    return table


def field_scores(answers: Sequence[Answer]) -> dict[str, float]:
    """For each field of the expected JSON objects, the share of those that have it whose answer has the same value."""
    right, asked = Counter[str](), Counter[str]()
    for answer in answers:
        given = json_fields(answer.text or "") or {}
        for name, value in (json_fields(answer.expected) or {}).items():
            asked[name] += 1
            right[name] += name in given and given[name] == value
    return {name: right[name] / count for name, count in asked.items() if name}
