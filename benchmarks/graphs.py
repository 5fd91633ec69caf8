"""How many kernels a step gives a GPU, beside mlx-lm. The graphs are built and never run, so no GPU is needed."""

import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import numpy as np
lazy import mlx_lm
lazy from mlx import nn, optimizers
lazy from mlx_lm.models.cache import BatchKVCache, KVCache
lazy from mlx_lm.tuner import linear_to_lora_layers
lazy from mlx_lm.tuner.trainer import default_loss

from benchmarks import peers
from benchmarks.harness import Contender, Figure, Measure, Row
from benchmarks.open_models import GRANITE, SMOLLM2_135M, OpenModel
from gabctl import ops
from gabctl.model import Batch, Transformer
from gabctl.ops.definitions.kv_cache import stack_of
from gabctl.ops.definitions.linear import compute_dtype
lazy from gabctl.formats import StoredModel, read_model
lazy from gabctl.train.parameters import choose_parameters, zeros
lazy from gabctl.train.recipe import load_recipe

_SEQUENCES, _CACHED, _RANK, _ROWS = (1, 8), 100, 16, (4, 128)
# These only describe memory anew.
_VIEWS = {"AsStrided", "Broadcast", "Copy", "CustomTransforms", "Depends", "ExpandDims", "Flatten", "Reshape", "Slice"}
_VIEWS |= {"Split", "Squeeze", "StopGradient", "Transpose", "Unflatten", "View"}


def kernels(*results: Any) -> Counter[str]:
    """By kind, the kernels that would compute these arrays. A concatenation copies each of its inputs with one."""
    text = io.StringIO()
    mx.export_to_dot(text, *results)
    counts = Counter[str]()
    for name, inputs in re.findall(r'label ="(\w+).*\n((?:".*" -> \d+\n)*)', text.getvalue()):
        if name not in _VIEWS:
            counts[name] += inputs.count("\n") if name == "Concatenate" else 1
    return counts


def _one_kernel(result: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """A stand-in for a function of `mx.fast`. It is one kernel each way, as on Metal, where a CPU would take many."""

    def stand_in(*arguments: Any, **options: Any) -> mx.array:
        inputs = [value for value in (*arguments, *options.values()) if isinstance(value, mx.array)]
        call: Any = mx.custom_function(lambda *inputs: mx.contiguous(mx.depends(result(*inputs), inputs)))

        @call.vjp
        def _(inputs: tuple[mx.array, ...], cotangent: mx.array, output: mx.array) -> tuple[mx.array, ...]:
            kernel = mx.contiguous(mx.depends(cotangent, [output]))
            return tuple(mx.depends(x, [kernel]) for x in (inputs if isinstance(inputs, tuple) else [inputs]))

        return call(*inputs)

    return stand_in


@contextmanager
def pretended_gpu() -> Iterator[None]:
    """Graphs are built as for Metal. Their values mean nothing."""
    like_first = _one_kernel(lambda x, *_: x)
    stand_ins = dict.fromkeys(["rms_norm", "layer_norm", "rope"], like_first)
    attention = mx.fast.scaled_dot_product_attention

    def attend(q: mx.array, *others: mx.array, **options: Any) -> mx.array:
        """Under an array mask Metal has no fused backward pass."""
        fused = q.shape[2] <= ops.DECODE_TOKENS or not isinstance(options.get("mask"), mx.array)
        return (like_first if fused else attention)(q, *others, **options)

    losses = _one_kernel(lambda _, targets: targets.view(mx.float32))
    with (
        mx.stream(mx.cpu),
        patch.object(mx, "default_device", lambda: mx.Device(mx.gpu)),
        patch.object(mx.cuda, "is_available", lambda: False),
        patch.object(mx, "async_eval", lambda *_: None),
        patch.multiple(mx.fast, **stand_ins, scaled_dot_product_attention=attend, cross_entropy=losses),
    ):
        yield


def decode_step(model: Transformer, sequences: int) -> Counter[str]:
    caches, ids = [model.new_cache() for _ in range(sequences)], mx.array([0] * sequences)
    for number, cache in enumerate(caches):
        cache.length = _CACHED - number
    mx.eval(stack_of(caches, compute_dtype(model.precision)).layers)
    return kernels(model.extend(caches, ids, [1] * sequences))


def lora_step(stored: StoredModel, *, packed: bool) -> Counter[str]:
    """The forward and backward pass, clipping and AdamW."""
    recipe = load_recipe("lora", [f"lora.rank={_RANK}", "lora.init_scale=1", "lora.markers=false"])
    parameters, ids = choose_parameters(stored, recipe, ""), mx.array(np.zeros(_ROWS, np.int32))
    assemble, weights = parameters.assembler(), parameters.initial()

    def objective(weights: ops.Tree, ids: mx.array) -> tuple[mx.array, ops.Tree]:
        model = Transformer(stored.config, assemble(weights), "bf16")
        loss = 0 - model.token_losses(Batch(ids, ids, ids if packed else None)).sum()
        return loss, {"loss": loss}

    report, gradients = ops.accumulator(objective)(weights, {}, ids)
    step = ops.AdamWStep(1, 1e-4, gradient_scale=ops.clipping(gradients, report["loss"], 1.0)[1])
    return kernels(ops.adamw(weights, gradients, zeros(parameters.shapes), zeros(parameters.shapes), step))


def _figures(decode: Callable[[int], Counter[str]], loras: dict[str, Callable[[], Counter[str]]]) -> Measure:
    with pretended_gpu():
        counts = {f"decode {sequences}": decode(sequences) for sequences in _SEQUENCES}
        counts |= {name: lora() for name, lora in loras.items()}
    return lambda: {name: count.total() for name, count in counts.items()}


def _ours(model: OpenModel) -> Measure:
    stored = read_model(model.original())
    with pretended_gpu():
        model = Transformer.from_stored(stored.config, stored.weights)
    loras = {"lora": partial(lora_step, stored, packed=False), "packed": partial(lora_step, stored, packed=True)}
    return _figures(partial(decode_step, model), loras)


def _mlx_lm(open_model: OpenModel) -> Measure:
    """As its generators and its trainer build their steps, with clipping added."""
    model, _ = mlx_lm.utils.load_model(open_model.folder())

    def decode(sequences: int) -> Counter[str]:
        caches = [BatchKVCache([*range(sequences)]) if sequences > 1 else KVCache() for _ in model.layers]
        size = model.args.hidden_size // model.args.num_attention_heads
        for cache in caches:
            held = mx.zeros((sequences, model.args.num_key_value_heads, _CACHED, size), mx.bfloat16)
            cache.update_and_fetch(held, held)
            mx.eval(vars(cache))
        return kernels(model(mx.array([[0]] * sequences), caches))

    def lora() -> Counter[str]:
        model.freeze()
        adapted = {name for name, _ in model.layers[0].named_modules() if name.endswith("_proj")}
        linear_to_lora_layers(model, len(model.layers), {"rank": _RANK, "scale": 2.0, "dropout": 0.0, "keys": adapted})
        optimizer = optimizers.AdamW(1e-4)
        optimizer.init(model.trainable_parameters())
        batch = mx.zeros((_ROWS[0], _ROWS[1] + 1), mx.int32), mx.zeros((_ROWS[0], 2), mx.int32)
        mx.eval(state := [model.state, optimizer.state], batch)

        @partial(mx.compile, inputs=state, outputs=state)
        def step(*batch: mx.array) -> Any:
            losses, gradients = nn.value_and_grad(model, default_loss)(model, *batch)
            optimizer.update(model, optimizers.clip_grad_norm(gradients, 1.0)[0])
            return losses

        return kernels(step(*batch), model.trainable_parameters(), optimizer.state)

    return _figures(decode, {"lora": lora})


def rows() -> list[Row]:
    jobs = {f"decode {sequences}": f"a decode step of {sequences}" for sequences in _SEQUENCES}
    jobs |= {"lora": "a LoRA step", "packed": "a LoRA step on packed rows"}
    return [
        Row(
            f"graph-{model.name}",
            [
                Figure(f"{model.title}: {job}", "kernels", None if name == "packed" else 1, quantity=name)
                for name, job in jobs.items()
            ],
            Contender("gabctl", partial(_ours, model)),
            [Contender("mlx-lm", partial(_mlx_lm, model), absent=peers.not_installed("mlx_lm"))],
            model.folder,
            rounds=1,
            in_turn=True,
        )
        for model in (SMOLLM2_135M, GRANITE)
    ]
