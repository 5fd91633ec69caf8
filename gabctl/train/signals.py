"""The signals that stop a long run, and the sleep that must not."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType


@contextmanager
def stop_on_signals() -> Iterator[threading.Event]:
    """Ctrl-C, SIGTERM and a closed terminal set the event. A second Ctrl-C interrupts at once."""
    stop = threading.Event()

    def ask_to_stop(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    stack.callback(signal.signal, number, signal.signal(number, ask_to_stop))
        yield stop


@contextmanager
def kept_awake() -> Iterator[None]:
    """Stop a Mac from going to sleep."""
    with ExitStack() as stack:
        if sys.platform == "darwin":
            keeper = stack.enter_context(subprocess.Popen(["/usr/bin/caffeinate", "-is", "-w", str(os.getpid())]))
            stack.callback(keeper.terminate)
        yield
