"""The functions that `ChatTemplate` replaces."""

import numpy as np

from gabctl.errors import InputError
from gabctl.tokenizer.gab.turns import arrange, render  # noqa: F401
from gabctl.tokenizer.markers import ASSISTANT, END, END_THINK, STAND_INS, USER
from gabctl.tokenizer.messages import Message
from gabctl.tokenizer.vocabulary import Vocabulary

ROLES = ("system", "user", "assistant")


def parse_rendered(rendered: bytes) -> list[Message]:
    """The inverse of `render`."""
    turns = []
    for turn in rendered.split(STAND_INS[END])[:-1]:
        trace, _, content = turn[1:].rpartition(STAND_INS[END_THINK])
        role = "user" if turn.startswith(STAND_INS[USER]) else "assistant"
        turns.append(Message(role, content.decode(), trace[1:].decode() if trace else None))
    return turns


def require_markers(vocabulary: Vocabulary, rendered: bytes) -> None:
    """Refuse rendered text that uses a marker which the vocabulary lacks."""
    for name, stand_in in STAND_INS.items():
        if vocabulary.marker(name) is None and stand_in in rendered:
            raise InputError(f"the vocabulary has no {name} marker, which chat needs. Use a BPE one from train-bpe.")


def scored_mask(vocabulary: Vocabulary, ids: np.ndarray) -> np.ndarray:
    """Which ids of whole turns are scored: those after `<|assistant|>`, up to and including its `<|end|>`."""
    opens = np.flatnonzero(ids == vocabulary.marker(ASSISTANT))
    ends = np.flatnonzero(ids == vocabulary.marker(END))
    edges = np.stack([opens, ends[np.searchsorted(ends, opens)]], axis=1).ravel() + 1
    lengths = np.diff(edges, prepend=0, append=len(ids))
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
