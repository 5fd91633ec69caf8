"""Showing a reply while it is generated: the answer on stdout, a trace on stderr."""

import sys
import time
from typing import TYPE_CHECKING, TextIO

from gabctl.cli import output

if TYPE_CHECKING:
    from gabctl.infer.reply import Piece

_FRAME_SECONDS = 0.03  # each write wakes the terminal, which takes a core from the model


def dimmed(text: str, file: TextIO) -> str:
    return f"\x1b[2m{text}\x1b[0m" if text and output.takes_colour(file) else text


class ReplyPrinter:
    def __init__(self, *, traces: bool = True) -> None:
        self._traces = traces
        self._waiting: list[str] = []
        self._thinking = False
        self._line_open = False
        self._written_at = 0.0

    def add(self, pieces: "list[Piece]") -> None:
        for piece in pieces:
            if piece.thinking and not self._traces:
                continue
            if piece.thinking != self._thinking:
                self._switch()
            self._waiting.append(piece.text)
        if self._waiting and time.monotonic() - self._written_at >= _FRAME_SECONDS:
            self._write()

    def close(self) -> None:
        if self._thinking:
            self._switch()
        self._write()
        print(flush=True)

    def _switch(self) -> None:
        """Words mark where a trace starts and ends, for terminals that cannot dim."""
        self._write()
        self._thinking = not self._thinking
        mark = "Thinking…\n" if self._thinking else "\n" * self._line_open + "…done thinking.\n\n"
        print(dimmed(mark, sys.stderr), end="", file=sys.stderr, flush=True)

    def _write(self) -> None:
        if text := output.inert("".join(self._waiting)):
            file = sys.stderr if self._thinking else sys.stdout
            file.write(dimmed(text, file) if self._thinking else text)
            file.flush()
            self._line_open = not text.endswith("\n")
            self._written_at = time.monotonic()
        self._waiting.clear()
