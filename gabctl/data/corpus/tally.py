"""Counting what is lost between a corpus and its tokens, and telling the user."""

import logging
from collections import Counter

import msgspec

from gabctl.errors import InputError
from gabctl.tokenizer import describe_lacking

log = logging.getLogger(__name__)

_MOST_LACKING = 0.1  # of a text's bytes


class Tally(msgspec.Struct, frozen=True):
    text_bytes: int = 0  # that were read
    skipped: int = 0  # bad records, with --skip-bad
    first_fault: str | None = None
    left_out: dict[str, int] = {}  # sound records that are not to be learnt, by reason
    lacking: dict[str, int] = {}  # characters that the vocabulary cannot write

    def __add__(self, later: Tally) -> Tally:
        return Tally(
            self.text_bytes + later.text_bytes,
            self.skipped + later.skipped,
            self.first_fault or later.first_fault,
            dict(Counter(self.left_out) + Counter(later.left_out)),
            dict(Counter(self.lacking) + Counter(later.lacking)),
        )

    def counts(self) -> dict[str, int]:
        counts = {"skipped": self.skipped, "records_left_out": sum(self.left_out.values())}
        return counts | ({"lacking_characters": sum(self.lacking.values())} if self.lacking else {})

    def _reasons(self) -> str:
        return ", ".join(f"{count:,} {reason}" for reason, count in Counter(self.left_out).most_common())

    def why_empty(self) -> str:
        if self.left_out:
            return f"every record was left out ({self._reasons()}{f', {self.skipped:,} bad' * bool(self.skipped)})"
        return f"all {self.skipped:,} records were skipped" if self.skipped else "the input is empty"

    def require_meaning(self, corpus: str) -> None:
        """Refuse a text that its tokens no longer stand for. What replaces the lost characters is easy to predict."""
        lost = sum(len(character.encode()) * count for character, count in self.lacking.items())
        if lost > _MOST_LACKING * self.text_bytes:
            raise InputError(
                f"{corpus}: {describe_lacking(Counter(self.lacking))}. That is "
                f"{lost / self.text_bytes:.0%} of the text, too much for a result to mean anything. "
                "Use a vocabulary that was made for such text, as gabctl train-bpe makes one."
            )

    def warn(self) -> None:
        if self.skipped > 1:  # the first was named when it was met
            log.warning(f"skipped {self.skipped:,} bad records in all.")
        if total := sum(self.left_out.values()):
            log.warning(f"left out {total:,} record{'s' * (total > 1)}: {self._reasons()}.")
        if self.lacking:
            log.warning(f"{describe_lacking(Counter(self.lacking))}.")
