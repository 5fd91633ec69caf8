"""What is trained: all of a model's weights, or adapters over a frozen model."""

from gabctl.formats import StoredModel
from gabctl.train.parameters.base import Arrays, Assemble, Parameters, Shapes, trainable, zeros
from gabctl.train.parameters.full import AllWeights
from gabctl.train.parameters.lora import Adapters
from gabctl.train.recipe import Recipe


def choose_parameters(model: StoredModel, recipe: Recipe, start_fingerprint: str, held_bytes: int = 0) -> Parameters:
    parameters = (Adapters if recipe.lora.rank else AllWeights)(model, recipe, start_fingerprint)
    parameters.held_bytes = held_bytes
    return parameters
