"""Whether an exported model may be made to think.

Ollama, llama-server and mlx-lm turn thinking on unless they are told not to. Every Gab vocabulary has the markers for
it, but a model that never saw a trace would not close one, and its whole answer would be taken for thinking.
"""

from typing import Any
from weakref import WeakKeyDictionary

import mlx.core as mx

from gabctl.formats.loaded_model import runnable
from gabctl.formats.memory_maps import release
from gabctl.formats.model_file import StoredModel
from gabctl.model.transformer import Block, Pass
from gabctl.tokenizer import BytePairs
from gabctl.tokenizer.messages import Chat, Message

_QUESTION = "What is 12 + 34?"
_LEAST_PROBABILITY = 0.01  # a marker that was never a target gets thousands of times less
_answers = WeakKeyDictionary[StoredModel, bool]()  # an export may ask twice, and each answer takes a forward pass


def _releasing(block: Block, stored: StoredModel) -> Any:
    """So that only one block's weights are in memory at a time."""

    def run_block(h: mx.array, run: Pass) -> mx.array:
        h = block(h, run)
        for weight in stored.weights.values():
            release(weight)
        return h

    return run_block


def may_think(stored: StoredModel) -> bool:
    if stored not in _answers:
        _answers[stored] = _opens_traces(stored)
    return _answers[stored]


def _opens_traces(stored: StoredModel) -> bool:
    """An open model's own template knows. With Gab's, the model must sometimes open a trace unasked."""
    vocabulary = stored.vocabulary
    if not (isinstance(vocabulary, BytePairs) and vocabulary.can_chat and vocabulary.template.trace):
        return True
    prompt = vocabulary.template.prompt(Chat([Message("user", _QUESTION)]))
    with mx.stream(mx.cpu):  # a GPU would need a copy of every weight
        model = runnable(stored)
        model.blocks = [_releasing(block, stored) for block in model.blocks]
        probabilities = mx.softmax(model.logits(prompt[-stored.config.context :])[-1])
        return bool(probabilities[vocabulary.template.trace.open] > _LEAST_PROBABILITY)


def chat_template(stored: StoredModel) -> str:
    """The model's Jinja template, with thinking switched off if it would only do harm."""
    assert stored.vocabulary is not None
    return ("" if may_think(stored) else "{%- set enable_thinking = false -%}\n") + stored.vocabulary.template.jinja
