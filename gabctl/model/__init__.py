"""One transformer, whose config makes it Gab, WikiGPT or one of the open families."""

from gabctl.model.config import ModelConfig, RopeScaling
from gabctl.model.families import FAMILIES, GAB_1B, GAB_100M, WIKIGPT_25M, family_of, preset
from gabctl.model.initial import initial_weights
from gabctl.model.tensors import Tensor, count_parameters, tensors
from gabctl.model.transformer import Batch, Losses, Transformer
