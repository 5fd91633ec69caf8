"""Training every weight."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from gabctl import ops
from gabctl.formats import write_safetensors
from gabctl.model import initial_weights, tensors
from gabctl.train.parameters.base import Arrays, Assemble, Parameters, Shapes, trainable


class AllWeights(Parameters):
    advice = "The `lora` recipe, or --set lora.rank=16, takes far less."

    @cached_property
    def shapes(self) -> Shapes:
        return {name: tensor.shape for name, tensor in tensors(self.model.config).items()}

    def initial(self) -> ops.Tree:
        if self.model.weights:
            return {name: trainable(weight) for name, weight in self.model.weights.items()}
        return initial_weights(self.model.config, self.recipe.train.seed, self.recipe.train.init)

    def assembler(self) -> Assemble:
        return dict

    def write_model(self, path: Path, trained: Arrays) -> None:
        write_safetensors(path, replace(self.model, weights=dict(trained)))
