"""Model files in and out, and finding them."""

from gabctl.formats.configs import read_config
from gabctl.formats.converting import convert, target_of
from gabctl.formats.describing import describe_model
from gabctl.formats.finding import NoModelError, find_model
from gabctl.formats.flat import write_flat
from gabctl.formats.loading import (
    LoadedModel,
    find_vocabulary,
    is_vocabulary_file,
    load_model,
    open_model_file,
    read_model,
    vocabulary_source,
)
from gabctl.formats.memory_maps import release, row_major
from gabctl.formats.model_file import ModelFile, Provenance, StoredModel, cast_releasing, expert_part, file_name, parts
from gabctl.formats.safetensors import write_safetensors
from gabctl.formats.tensor_file import Layout, read_tensors, stream_tensors, write_tensors
