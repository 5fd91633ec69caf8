"""Showing a reply while it is generated: the answer on stdout, a trace on stderr."""

import sys
import time
from typing import TextIO

from gabctl.cli import output
lazy from gabctl.infer.reply import Reply

_FRAME_SECONDS = 0.03  # each write wakes the terminal, which takes a core from the model


def dimmed(text: str, file: TextIO) -> str:
    return f"\x1b[2m{text}\x1b[0m" if text and output.takes_colour(file) else text


class ReplyPrinter:
    """A trace that is never closed comes again as the answer, and must still be seen only once.

    So on a terminal a trace streams and such an answer is left out, and in a pipe a trace waits until it is closed.
    """

    def __init__(self, reply: Reply, *, traces: bool = True) -> None:
        self._reply, self._traces = reply, traces
        self._live = traces and sys.stdout.isatty() and sys.stderr.isatty()
        self._shown = 0  # pieces
        self._waiting: list[str] = []
        self._thinking = self._line_open = False
        self._written_at = 0.0

    def update(self) -> None:
        """Show what the reply has gained."""
        reply = self._reply
        while self._shown < len(reply.pieces):
            piece = reply.pieces[self._shown]
            if piece.thinking and not (self._live or reply.has_trace or reply.finish):
                break
            self._shown += 1
            if piece.thinking:
                wanted = self._live or (self._traces and reply.has_trace)
            else:
                wanted = reply.has_trace or not self._thinking
            if wanted:
                if piece.thinking != self._thinking:
                    self._switch()
                self._waiting.append(piece.text)
        if self._waiting and time.monotonic() - self._written_at >= _FRAME_SECONDS:
            self._write()

    def close(self) -> None:
        self.update()
        if self._thinking:
            self._switch()
        self._write()
        print(flush=True)

    def _switch(self) -> None:
        """Words mark where a trace starts and ends, for terminals that cannot dim."""
        self._write()
        self._thinking = not self._thinking
        end = "…done thinking.\n\n" if self._reply.has_trace else "…the trace never closed, so that is the answer."
        mark = "Thinking…\n" if self._thinking else "\n" * self._line_open + end
        print(dimmed(mark, sys.stderr), end="", file=sys.stderr, flush=True)

    def _write(self) -> None:
        if text := output.inert("".join(self._waiting)):
            file = sys.stderr if self._thinking else sys.stdout
            file.write(dimmed(text, file) if self._thinking else text)
            file.flush()
            self._line_open = not text.endswith("\n")
            self._written_at = time.monotonic()
        self._waiting.clear()
