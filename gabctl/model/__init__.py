"""One transformer, configured as Gab's mixture of experts, dense Gab or WikiGPT."""

from gabctl.model.config import GAB_1B, GAB_100M, WIKIGPT_25M, ModelConfig
from gabctl.model.initial import initial_weights
from gabctl.model.tensors import Tensor, count_parameters, tensors
from gabctl.model.transformer import Batch, Losses, Transformer
