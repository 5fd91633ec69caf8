"""What an answer must look like, compiled once for any number of replies."""

import json
import re
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from gabctl.errors import InputError
from gabctl.infer.constraints.endings import Endings
from gabctl.infer.constraints.schemas import MOST_BYTES, json_rule
from gabctl.infer.constraints.tokens import tokens_of
from gabctl.tokenizer import Vocabulary, describe_lacking
from gabctl.tokenizer.texts import to_utf8

_LIMITS = LLParserLimits(verbose_errors=False)
LEAD = r"/[ \n]{1,2}/?"  # which a reply allows only where its model expects to write it


class Constraint:
    """It never changes, and any thread may make one. What cannot be enforced is refused with an `InputError`."""

    def __init__(self, vocabulary: Vocabulary, grammar: str, *, closes: bool = True) -> None:
        """`grammar` is in llguidance's dialect of Lark, with `json_rule` for JSON and `<[id]>` for a marker.

        If it `closes`, an answer that runs out of tokens is completed for the model. Otherwise it is cut off.
        """
        if (size := len(to_utf8(grammar))) > 2 * MOST_BYTES:
            raise InputError(f"the choices or schemas are too large, at {size:,} bytes. Give fewer.")
        self.tokens = tokens_of(vocabulary)
        self.matcher = LLMatcher(
            self.tokens.tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=_LIMITS
        )
        self.matcher.compute_bitmask()  # some faults show only now
        if self.matcher.is_error():
            raise InputError(f"the schema cannot be enforced: {cause(self.matcher)}. Change or simplify that part.")
        self.closes, self.endings = closes, Endings(self.tokens, grammar)
        self.shortest = self.endings.find(self.matcher)

    @classmethod
    def json(cls, vocabulary: Vocabulary, schema: dict[str, Any] | None = None) -> Constraint:
        """JSON that satisfies a schema, or without one any JSON object."""
        _require_characters(vocabulary, '{}[]":,0123456789', "JSON")
        return cls(
            vocabulary, f"start: {LEAD} value\nvalue: {json_rule({'type': 'object'} if schema is None else schema)}"
        )

    @classmethod
    def choices(cls, vocabulary: Vocabulary, choices: Sequence[str]) -> Constraint:
        if isinstance(choices, str) or not choices or not all(isinstance(one, str) and one.strip() for one in choices):
            raise InputError("the choices must be a list of one or more texts, none of them empty.")
        _require_characters(vocabulary, "".join(choices), "the choices")
        listed = " | ".join(json.dumps(choice.strip(), ensure_ascii=False) for choice in choices)
        return cls(vocabulary, f"start: {LEAD} CHOICE\nCHOICE: {listed}")


def _require_characters(vocabulary: Vocabulary, text: str, what: str) -> None:
    if lacking := vocabulary.lacking(to_utf8(text)):
        raise InputError(f"the model cannot write {what}: {describe_lacking(lacking)}.")


def cause(matcher: LLMatcher) -> str:
    """Why a matcher failed, on one line and without the grammar's text."""
    said = re.split(r"<non-verbose/?>|<backtrace>|\n *\d+ \|", matcher.get_error())[0]
    if "coerce_one_of" in said:
        return "oneOf is supported only where no value can fit two of its parts, and anyOf always"
    if "regex parse error" in said:  # the cause follows the whole pattern
        return f"in a pattern, {said.rpartition('error: ')[2].strip()[:300]}"
    return " ".join(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", said).split())[:300].rstrip(".")
