"""Model files in and out, and finding them."""

from gabctl.formats.finding import NoModelError, find_model
from gabctl.formats.flat import write_flat
from gabctl.formats.loading import LoadedModel, find_vocabulary, load_model, open_model_file, read_model
from gabctl.formats.runs import checkpoints, run_data, run_model, run_of
from gabctl.formats.safetensors import write_safetensors
from gabctl.formats.stored import ModelFile, Provenance, StoredModel
from gabctl.formats.tensor_file import Layout, read_tensors, stream_tensors, write_tensors
