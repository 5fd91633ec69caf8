"""Turning tokens' bytes into text that is safe to stream."""

import codecs
from collections.abc import Sequence

from gabctl.tokenizer.texts import shared_length

_Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    """Releases whole characters only, and holds back whatever may yet turn out to be a stop string."""

    def __init__(self, stops: Sequence[str] = (), padding: str = "", omitted: str = "", *, trim: bool = False) -> None:
        """It leaves out `omitted`, and as much of `padding` as the text starts with, or with `trim` any white space."""
        self._stops, self._padding, self._omitted, self._trim = stops, padding, omitted, trim
        self._awaited = [*stops, omitted] if omitted else stops
        self._decoder = _Decoder("replace")
        self._held = ""
        self.released = 0  # characters
        self.stopped = False

    @property
    def length(self) -> int:
        """The whole characters so far, released or not."""
        return self.released + len(self._held)

    @property
    def rest(self) -> bytes:
        """The bytes that were added but not released, which start with the stop string if one was met."""
        return self._held.encode() + self._decoder.getstate()[0]

    def add(self, data: bytes, *, last: bool = False) -> str:
        """The text that these bytes release."""
        if self.stopped:
            return ""
        text = self._held + self._decoder.decode(data, last)
        if self._padding and text:
            padded = shared_length(self._padding, text)
            text, self._padding = text[padded:], self._padding[padded:] if padded == len(text) else ""
        if self._trim and not self.released:
            text = text.lstrip()
        if self._omitted:
            text = text.replace(self._omitted, "")
        end = len(text)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, end = True, min(found)
        elif self._awaited and not last:
            end = min(_start_of_part(text, awaited) for awaited in self._awaited)
        self._held = text[end:]
        self.released += end
        return text[:end]


def _start_of_part(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    at = text.find(stop[0])
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
