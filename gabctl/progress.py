"""How long work reports its progress, without knowing who shows it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

# Given a title, a total (None if unknown) and a unit, it yields a function to call with each amount that is done.
type ShowProgress = Callable[[str, float | None, str], AbstractContextManager[Callable[[int], None]]]


def no_progress(title: str, total: float | None, unit: str) -> AbstractContextManager[Callable[[int], None]]:
    return nullcontext(lambda amount: None)
