"""How a model writes its calls to tools, and reading them back as they are generated."""

import json
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from gabctl.tokenizer.messages import ToolCall

_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


class CallFormat(NamedTuple):
    """The fixed text round calls: `opening` NAME `middle` ARGUMENTS `separator` NAME `middle` ARGUMENTS `closing`."""

    opening: str
    middle: str
    separator: str | None  # None if a reply holds one call at most
    closing: str
    other_tag: str = ""  # that the model writes too, in place of the opening's

    @property
    def tag(self) -> str:
        """What announces calls, after any text. Without one, calls can only be the whole reply."""
        return tag[0] if (tag := _TAG.match(self.opening)) else ""

    @property
    def openings(self) -> dict[str, str]:
        """Each way to start calls, by its tag."""
        others = {self.other_tag: self.other_tag + self.opening.removeprefix(self.tag)} if self.other_tag else {}
        return {self.tag: self.opening} | others

    def write(self, calls: Iterable[ToolCall]) -> str:
        written = (call.name + self.middle + json.dumps(call.arguments, ensure_ascii=False) for call in calls)
        return self.opening + (self.separator or "").join(written) + self.closing


def json_list(tag: str = "", other_tag: str = "") -> CallFormat:
    return CallFormat(tag + '[{"name": "', '", "arguments": ', '}, {"name": "', "}]", other_tag)


class CallPiece(NamedTuple):
    """A stretch of a call's arguments. The first of each call has its name instead."""

    number: int
    name: str = ""
    arguments: str = ""


class CallReader:
    """Splits an answer, as it arrives, into text and calls. A grammar has kept the calls to their format."""

    def __init__(self, form: CallFormat, names: Collection[str], *, after_text: bool) -> None:
        """With `after_text`, calls may follow text, if the format has a tag."""
        self._form, self._names, self._searches = form, names, after_text and bool(form.tag)
        self._openings = list(form.openings.values())
        self._held, self._plain = "", False
        self._depth, self._quoted, self._escaped = 0, False, False  # within the arguments
        self.count = 0
        self.unfinished = False  # whether the last call lacks some of its arguments

    def add(self, text: str, *, last: bool = False) -> list[str | CallPiece]:
        """What this text releases."""
        self._held += text
        found: list[str | CallPiece] = [] if self.count else [self._take_text()]
        while self._held and not self._plain:
            piece = self._take_arguments() if self.unfinished else self._take_name()
            if piece is None:
                break
            found.append(piece)
        if not self.count and (self._plain or last):
            found.append(self._take(len(self._held)))
        return [piece for piece in found if piece]

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken

    def _take_text(self) -> str:
        """The text that cannot be the start of a call, nor the white space before one."""
        if not self._searches:
            self._plain |= not self._may_open(len(self._held) - len(self._held.lstrip()))
            return ""
        starts = (found.start() for found in re.finditer(re.escape(self._form.tag[0]), self._held))
        return self._take(len(self._held[: next(filter(self._may_open, starts), None)].rstrip()))

    def _may_open(self, at: int) -> bool:
        return any(opening.startswith(self._held[at : at + len(opening)]) for opening in self._openings)

    def _take_name(self) -> CallPiece | None:
        befores = [self._form.separator or ""] if self.count else self._openings
        starts = [self._held.index(before) + len(before) for before in befores if before in self._held]
        name, middle, rest = self._held[min(starts) :].partition(self._form.middle) if starts else ("", "", "")
        if not middle:
            return None
        if name not in self._names:  # an unclosed trace becomes the answer, and no grammar has bound that
            self._plain = True
            return None
        self._held, self.unfinished = rest, True
        self.count += 1
        return CallPiece(self.count - 1, name)

    def _take_arguments(self) -> CallPiece:
        length = 0
        while self.unfinished and length < len(self._held):
            character = self._held[length]
            length += 1
            if self._escaped or character == "\\":
                self._escaped = not self._escaped
            elif character == '"':
                self._quoted = not self._quoted
            elif character in "{}" and not self._quoted:
                self._depth += 1 if character == "{" else -1
                self.unfinished = self._depth > 0
        return CallPiece(self.count - 1, arguments=self._take(length))
