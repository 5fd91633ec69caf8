import json
import shutil

import numpy as np

from gabctl import formats, ops
from gabctl.formats.families import config_fields
from gabctl.formats.safetensors.model import file_arrays
from gabctl.model import initial_weights, preset, tensors
from tests.conftest import FIXTURES
from tests.tokenizer.open_models import write_tokenizer

MOE, DENSE, WIKIGPT = FAMILIES = [FIXTURES / f"tiny-{name}" for name in ("moe", "dense", "wikigpt")]
ROUTER_LAST = FIXTURES / "tiny-moe-router-last.weights"
LLAMA = preset("llama", vocab=448, dim=16, layers=1, heads=4, kv_heads=2, hidden=24, context=64)


def expected(folder):
    return json.loads((folder / "expected.json").read_text("utf-8")) | {"logits": np.load(folder / "logits.npy")}


def logits(model, folder, dtype=None):
    return np.array(formats.load_model(model, dtype).transformer.logits(expected(folder)["ids"]))


def assert_gives_the_logits_of(model, folder):
    np.testing.assert_allclose(logits(model, folder), expected(folder)["logits"], atol=1e-4, rtol=0)


def assert_same_weights(first, second):
    assert first.config == second.config
    for name in tensors(first.config):
        np.testing.assert_array_equal(ops.to_float32(first.weights[name]), ops.to_float32(second.weights[name]), name)


def published_arrays(folder):
    """A fixture's tensors under their names in `model.safetensors`."""
    return {name: np.array(array, order="C") for name, array in file_arrays(formats.read_model(folder), None)}


def described(target, folder, **changes):
    """A folder with a fixture's config and vocabulary, and no weights."""
    target.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(folder / "vocab.json", target / "vocab.json")
    (target / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return target


def published(target, folder, arrays=None, **changes):
    """A folder as others publish it: a safetensors file without gabctl's record, a config and a vocabulary."""
    described(target, folder, **changes)
    formats.write_tensors(target / "model.safetensors", published_arrays(folder) if arrays is None else arrays)
    return target


def open_folder(target, **changes):
    """A random `LLAMA` as Transformers saves it."""
    weights = {name: np.array(weight) for name, weight in initial_weights(LLAMA, seed=0).items()}
    formats.write_tensors(target / "model.safetensors", weights)
    write_tokenizer(target, "dated")
    (target / "config.json").write_text(json.dumps(config_fields(LLAMA) | changes))
    return target


def sharded(target, folder):
    arrays = published_arrays(folder)
    where = {name: f"model-0000{number % 2 + 1}-of-00002.safetensors" for number, name in enumerate(arrays)}
    described(target, folder)
    for shard in set(where.values()):
        formats.write_tensors(target / shard, {name: arrays[name] for name in arrays if where[name] == shard})
    (target / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": where}))
    return target


def fake_run(folder, steps=(), final=None, recipe='[data]\npath = "/home/someone/data/pretrain"\n'):
    """A run whose checkpoints hold the dense fixture, and whose final model is the fixture `final`."""
    folder.mkdir(parents=True)
    (folder / "recipe.toml").write_text(recipe)
    for step in steps:
        formats.write_safetensors(folder / f"checkpoints/step-{step}/model.safetensors", formats.read_model(DENSE))
    if final:
        formats.write_safetensors(folder / "model.safetensors", formats.read_model(final))
    return folder


def files_in(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
