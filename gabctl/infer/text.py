"""Turning tokens' bytes into text that is safe to stream."""

import codecs
from collections.abc import Sequence

_Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    """Releases whole characters only, and holds back whatever may yet turn out to be a stop string."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self._stops = stops
        self._decoder = _Decoder("replace")
        self._held = ""
        self.released = 0  # characters
        self.stopped = False

    @property
    def length(self) -> int:
        """The whole characters so far, released or not."""
        return self.released + len(self._held)

    def add(self, data: bytes, *, last: bool = False) -> str:
        """The text that these bytes release."""
        if self.stopped:
            return ""
        text = self._held + self._decoder.decode(data, last)
        end = len(text)
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.stopped, end = True, min(found)
        elif self._stops and not last:
            end = min(_start_of_part(text, stop) for stop in self._stops)
        self._held = text[end:]
        self.released += end
        return text[:end]


def _start_of_part(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    place = text.find(stop[0])
    while place >= 0 and not stop.startswith(text[place:]):
        place = text.find(stop[0], place + 1)
    return len(text) if place < 0 else place
