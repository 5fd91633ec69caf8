"""Training every weight."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from gabctl import ops
from gabctl.formats import open_model_file, write_safetensors
from gabctl.model import initial_weights, tensors
from gabctl.train.parameters.base import Arrays, Assemble, Parameters, Shapes, trainable


class AllWeights(Parameters):
    advice = "The `lora` recipe, or --set lora.rank=16, takes far less."

    @cached_property
    def shapes(self) -> Shapes:
        return {name: tensor.shape for name, tensor in tensors(self.model.config).items()}

    def initial(self) -> ops.Tree:
        if self.model.weights:
            weights = {name: trainable(weight) for name, weight in self.model.weights.items()}
            self.model.check()
            return weights
        return initial_weights(self.model.config, self.recipe.train.seed, self.recipe.train.init)

    def assembler(self) -> Assemble:
        return dict

    def write_model(self, path: Path, trained: Arrays) -> None:
        write_safetensors(path, replace(self.model, weights=dict(trained)))

    write_checkpoint = write_model

    def read_checkpoint(self, path: Path) -> Mapping[str, ops.Stored]:
        return open_model_file(path).stored().weights

    def check(self) -> None:
        """Every weight is a copy."""
