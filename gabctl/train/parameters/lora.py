"""Low-rank adapters on attention and on every expert, over a frozen model."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from gabctl import ops
from gabctl.formats import adapted_weights, cast_releasing, read_tensors, weight_bytes, write_adapters, write_merged
from gabctl.model import Tensor, tensors
from gabctl.train.parameters.base import Arrays, Assemble, Parameters, Shapes, trainable


def _narrowed(weight: ops.Stored, tensor: Tensor) -> ops.Stored:
    """In bf16, to which every product would round it anyway."""
    if isinstance(weight, tuple) or tensor.stacked:
        return tuple(cast_releasing(weight[expert], "bf16") for expert in range(tensor.shape[0]))
    return cast_releasing(weight, "bf16")


class Adapters(Parameters):
    """A matrix NAME has `NAME.reduce` and `NAME.expand`. A tensor under its own name takes the frozen one's place."""

    advice = "Lower lora.rank, or start from a model made smaller with `gabctl convert --dtype q8`."

    @cached_property
    def _adapted(self) -> dict[str, Tensor]:
        table = tensors(self.model.config)
        return {name: tensor for name, tensor in table.items() if tensor.role in ("attention", "feed_forward")}

    @cached_property
    def _vocabulary_matrices(self) -> dict[str, Tensor]:
        table = tensors(self.model.config)
        return {name: tensor for name, tensor in table.items() if tensor.role in ("embedding", "output")}

    @cached_property
    def _markers(self) -> list[int]:
        vocabulary, settings = self.model.vocabulary, self.recipe.lora
        if settings.markers and not settings.embedding and vocabulary and vocabulary.can_chat:
            return sorted(vocabulary.template.marker_ids)
        return []

    @cached_property
    def _marker_rows(self) -> Arrays:
        """The markers' rows are trained as an adapter whose `expand` is fixed: it puts a row of `reduce` on each."""
        one_hot = (np.arange(self.model.config.vocab)[:, None] == self._markers).astype(np.float32)
        return {f"{name}.expand": one_hot for name in self._vocabulary_matrices if self._markers}

    @cached_property
    def shapes(self) -> Shapes:
        settings, shapes = self.recipe.lora, {}
        for name, tensor in self._vocabulary_matrices.items():
            if settings.embedding:
                shapes[name] = tensor.shape
            elif self._markers:
                shapes[f"{name}.reduce"] = len(self._markers), tensor.shape[1]
        for name, tensor in self._adapted.items():
            *stack, outputs, inputs = tensor.shape
            rank = settings.expert_rank if stack and settings.expert_rank else int(settings.rank)
            shapes |= {f"{name}.reduce": (*stack, rank, inputs), f"{name}.expand": (*stack, outputs, rank)}
        return shapes

    @property
    def frozen_bytes(self) -> int:
        stored = self.model.dtype if self.model.weights else "f32"
        return min(weight_bytes(self.model.config, dtype) for dtype in (stored, self.recipe.train.precision))

    def initial(self) -> ops.Tree:
        """One factor of each adapter starts at zero, so the first model is the frozen one."""
        random, base, adapters = np.random.default_rng(self.recipe.train.seed), self.model.weights, {}
        for name, shape in self.shapes.items():
            is_random = name.removesuffix(".reduce") in self._adapted
            bound = is_random * self.recipe.lora.init_scale * shape[-1] ** -0.5
            adapters[name] = trainable(base[name] if name in base else random.uniform(-bound, bound, shape))
        return adapters

    def assembler(self) -> Assemble:
        adapted, frozen = self._adapted, {}
        for name, weight in self.model.weights.items():
            narrow = name in adapted and self.recipe.train.precision == "bf16" and ops.dtype_of(weight) == "f32"
            frozen[name] = ops.place(_narrowed(weight, adapted[name]) if narrow else weight)
        fixed = {name: ops.place(one_hot) for name, one_hot in self._marker_rows.items()}
        return lambda trained: adapted_weights(frozen, fixed | trained)

    def write_model(self, path: Path, trained: Arrays) -> None:
        write_merged(path, self.model, {**trained, **self._marker_rows})

    def write_checkpoint(self, path: Path, trained: Arrays) -> None:
        base, adapters = Path(self.recipe.train.start), {**trained, **self._marker_rows}
        write_adapters(path, self.model, adapters, base_path=base, base_fingerprint=self.start_fingerprint)

    def read_checkpoint(self, path: Path) -> Mapping[str, ops.Stored]:
        return read_tensors(path)[0]

    def check(self) -> None:
        self.model.check()
