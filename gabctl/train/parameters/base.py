"""What the rest of training needs from any kind of parameters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from math import prod
from pathlib import Path

import mlx.core as mx
import numpy as np

from gabctl import ops
from gabctl.formats import StoredModel, release
from gabctl.train.recipe import Recipe

type Shapes = Mapping[str, tuple[int, ...]]
type Arrays = Mapping[str, np.ndarray]
type Assemble = Callable[[ops.Tree], Mapping[str, ops.Weight]]


def zeros(shapes: Shapes) -> ops.Tree:
    return {name: ops.zeros(shape) for name, shape in shapes.items()}


def trainable(weight: ops.Stored) -> mx.array:
    """A float32 copy that training may change. A mapped original is let go, so that no second copy builds up."""
    copy = ops.own(ops.to_float32(weight))
    for part in weight if isinstance(weight, tuple) else (weight,):
        release(part)
    return copy


class Parameters(ABC):
    """`model` is what training starts from. It has no weights if it is new."""

    advice: str  # how to make a fine-tune of this kind take less memory
    held_bytes = 0  # what the run's method holds beside them, such as a teacher

    def __init__(self, model: StoredModel, recipe: Recipe, start_fingerprint: str = "") -> None:
        self.model, self.recipe, self.start_fingerprint = model, recipe, start_fingerprint

    @cached_property
    @abstractmethod
    def shapes(self) -> Shapes:
        """Of the trained tensors."""

    @property
    def frozen_bytes(self) -> int:
        """The memory of the weights that are not trained."""
        return 0

    @property
    def count(self) -> int:
        return sum(map(prod, self.shapes.values()))

    @abstractmethod
    def initial(self) -> ops.Tree:
        """The trained tensors before the first step."""

    @abstractmethod
    def assembler(self) -> Assemble:
        """Put what is frozen on the device, and return what makes the model's weights from the trained tensors."""

    @abstractmethod
    def write_model(self, path: Path, trained: Arrays) -> None:
        """Write the ordinary model that the trained tensors amount to."""

    @abstractmethod
    def write_checkpoint(self, path: Path, trained: Arrays) -> None:
        """Write the trained tensors, as a file that every command can open as a model."""

    @abstractmethod
    def read_checkpoint(self, path: Path) -> Mapping[str, ops.Stored]: ...

    @abstractmethod
    def check(self) -> None:
        """Raise if a file that the model is read from has changed, which voids what was just computed."""
