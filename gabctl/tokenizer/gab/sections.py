"""Cutting long documents into sections, at places that depend on their content alone."""

from typing import Any

import numpy as np

from gabctl.tokenizer.gab.kernels import PIECES_AT_ONCE, digest, inlined, kernel
from gabctl.tokenizer.gab.splitting import WHITE_SPACE, Rules, split, unsigned
from gabctl.tokenizer.texts import LONGEST_WHOLE

_SHORTEST = 3 << 10
_MEAN_EXTRA = 1 << 10
_SEARCHED = 12 << 10
_CONTEXT = 48


@inlined
def is_space(byte: int) -> bool:
    return byte == 32 or 9 <= byte <= 13


@inlined
def _chosen_gap(text: Any, begin: int, delimiter: int) -> int:
    """The start of the white space round the first delimiter that the text before it selects, or 0.

    A delimiter's chance grows with its distance from the last, so sections are as long for prose as for code.
    """
    last = begin + _SHORTEST
    for at in range(begin + _SHORTEST, begin + _SEARCHED):
        if text[unsigned(at)] == delimiter:
            if digest(text, at - _CONTEXT, at) & _MEAN_EXTRA - 1 < at - last:
                gap = at
                while gap > at - _CONTEXT and is_space(text[gap - 1]):
                    gap -= 1
                if gap > at - _CONTEXT:
                    return gap
            last = at
    return 0


@kernel
def _find_cuts(text: Any, end: int, rules: Rules, marked: bool, at_gaps: bool, bounds: Any, cuts: Any) -> int:
    count = begin = 0
    while end - begin > LONGEST_WHOLE:
        cut = 0
        for delimiter in (10, 32):
            if at_gaps and not cut:
                cut = _chosen_gap(text, begin, delimiter)
        if not cut:
            cut = bounds[split(text, begin, end, rules, marked, bounds)]
        if cut > end - _SHORTEST:
            break
        cuts[count] = begin = cut
        count += 1
    return count


def cut_sections(text: bytes, rules: Rules, marked: bool, undecided: int) -> list[bytes]:
    """Cut between pieces until what is left is short."""
    # Where white space begins, so does a piece, unless a marker can run across it.
    at_gaps = not (marked and set(rules.markers.tobytes()) & set(WHITE_SPACE))
    cuts = np.empty(len(text) // (PIECES_AT_ONCE - 1) + 1, np.int64)
    bounds = np.empty(PIECES_AT_ONCE, np.int64)
    count = _find_cuts(np.frombuffer(text, np.uint8), len(text) - undecided, rules, marked, at_gaps, bounds, cuts)
    ends = cuts[:count].tolist()
    return [text[begin:end] for begin, end in zip([0, *ends], [*ends, len(text)], strict=True)]
