"""The keys by which rows are held out, which depend on their text alone."""

from typing import Any

import numpy as np

from gabctl.tokenizer.gab.kernels import digest, kernel
from gabctl.tokenizer.gab.sections import is_space
from gabctl.tokenizer.texts import Texts


@kernel
def _hash_rows(text: Any, begins: Any, ends: Any, keys: Any) -> None:
    for row in range(len(keys)):
        begin, end = begins[row], ends[row]
        while begin < end and is_space(text[begin]):
            begin += 1
        while begin < end and is_space(text[end - 1]):
            end -= 1
        keys[row] = digest(text, begin, end)


def row_keys(rows: Texts) -> np.ndarray:
    """A hash of each row, without the white space around it."""
    keys = np.empty(len(rows), np.int64)
    _hash_rows(rows.array, rows.begins, rows.ends, keys)
    return keys.view(np.uint64)
