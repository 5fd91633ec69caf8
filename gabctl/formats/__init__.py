"""Model files in and out, and finding them."""

from gabctl.formats.adapters import adapted_weights, fingerprint, write_adapters, write_merged
from gabctl.formats.converter import convert
from gabctl.formats.families import read_config
from gabctl.formats.flat import write_flat
from gabctl.formats.loaded_model import LoadedModel, load_model, placed_weights, runnable
from gabctl.formats.memory_maps import release, row_major
from gabctl.formats.model_file import ModelFile, Provenance, StoredModel, cast_releasing, file_name, parts
from gabctl.formats.reader import open_model_file, read_model
from gabctl.formats.registry import MODEL_SUFFIXES, output_format
from gabctl.formats.safetensors.model import write_safetensors
from gabctl.formats.safetensors.tensor_file import Layout, read_tensors, stream_tensors, write_tensors
from gabctl.formats.sources.model_name import NoModelError, find_model
from gabctl.formats.sources.vocabulary import find_vocabulary, is_vocabulary_file, vocabulary_source
from gabctl.formats.summary import describe_model, weight_bytes
