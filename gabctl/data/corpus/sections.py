"""Cutting long documents into sections, and the keys by which rows are held out. Both depend on content alone."""

from typing import Any

import numpy as np

from gabctl.tokenizer.gab.kernels import PIECES_AT_ONCE, digest, inlined, kernel
from gabctl.tokenizer.gab.splitting import WHITE_SPACE, Rules, split, unsigned
from gabctl.tokenizer.texts import Texts

LONGEST_WHOLE = 32 << 10
_SHORTEST = 3 << 10
_MEAN_EXTRA = 1 << 10
_SEARCHED = 12 << 10
_CONTEXT = 48


@inlined
def _is_space(byte: int) -> bool:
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
                while gap > at - _CONTEXT and _is_space(text[gap - 1]):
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


def cut_sections(text: bytes, rules: Rules, *, marked: bool, undecided: int = 0) -> list[bytes]:
    """Cut between pieces until what is left is short, so the sections' ids are exactly the whole text's.

    The start of a document is cut where the whole would be, if all but its last `undecided` bytes belong to it.
    """
    # Where white space begins, so does a piece, unless a marker can run across it.
    at_gaps = not (marked and set(rules.markers.tobytes()) & set(WHITE_SPACE))
    cuts = np.empty(len(text) // (PIECES_AT_ONCE - 1) + 1, np.int64)
    bounds = np.empty(PIECES_AT_ONCE, np.int64)
    count = _find_cuts(np.frombuffer(text, np.uint8), len(text) - undecided, rules, marked, at_gaps, bounds, cuts)
    ends = cuts[:count].tolist()
    return [text[begin:end] for begin, end in zip([0, *ends], [*ends, len(text)], strict=True)]


@kernel
def _hash_rows(text: Any, begins: Any, ends: Any, keys: Any) -> None:
    for row in range(len(keys)):
        begin, end = begins[row], ends[row]
        while begin < end and _is_space(text[begin]):
            begin += 1
        while begin < end and _is_space(text[end - 1]):
            end -= 1
        keys[row] = digest(text, begin, end)


def row_keys(rows: Texts) -> np.ndarray:
    """A hash of each row, without the white space around it."""
    keys = np.empty(len(rows), np.int64)
    _hash_rows(rows.array, rows.begins, rows.ends, keys)
    return keys.view(np.uint64)
