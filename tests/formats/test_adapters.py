"""A file of LoRA adapters is a model, for as long as its base is there."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from gabctl import formats
from gabctl.model import tensors
from tests.formats.helpers import DENSE, MOE, assert_same_weights, expected, logits


@pytest.fixture
def adapters(gabctl):
    gabctl("convert", MOE, "base.safetensors")
    base, random, arrays = formats.read_model("base.safetensors"), np.random.default_rng(0), {}
    for name, tensor in tensors(base.config).items():
        if tensor.is_matrix:
            *stack, outputs, inputs = tensor.shape
            arrays[f"{name}.reduce"] = 0.1 * random.standard_normal((*stack, 3, inputs), np.float32)
            arrays[f"{name}.expand"] = 0.1 * random.standard_normal((*stack, outputs, 3), np.float32)
    arrays["model.norm.weight"] = random.standard_normal(base.config.dim, np.float32)
    path, source = Path("adapters.safetensors"), Path("base.safetensors")
    formats.write_adapters(path, base, arrays, base_path=source, base_fingerprint=formats.fingerprint(base))
    formats.write_merged(Path("merged.safetensors"), base, arrays)
    return path


def test_adapters_run_and_convert_as_the_merged_model(gabctl, adapters, backend):
    merged = logits("merged.safetensors", MOE)
    assert np.abs(merged - expected(MOE)["logits"]).max() > 0.1
    np.testing.assert_allclose(logits(adapters, MOE), merged, atol=1e-4)
    gabctl("convert", adapters, "converted.safetensors")
    assert_same_weights(formats.read_model("converted.safetensors"), formats.read_model("merged.safetensors"))
    assert "also an input" in gabctl("convert", adapters, "base.safetensors", "--force", status=2).stderr


def test_adapters_that_name_each_other_are_refused(gabctl):
    stored = formats.read_model(DENSE)
    for name, other in ("a.safetensors", "b.safetensors"), ("b.safetensors", "a.safetensors"):
        own = {"model.norm.weight": stored.weights["model.norm.weight"]}
        formats.write_adapters(Path(name), stored, own, base_path=Path(other), base_fingerprint="0")
    assert "which has changed" in gabctl("generate", "-m", "a.safetensors", status=2).stderr


def test_a_base_that_changed_or_went_is_refused(gabctl, adapters):
    gabctl("convert", DENSE, "dense.safetensors")
    for other in "merged.safetensors", "dense.safetensors", adapters:
        shutil.copyfile(other, "base.safetensors")
        assert "base.safetensors, which has changed" in gabctl("generate", "-m", adapters, status=2).stderr
    Path("base.safetensors").unlink()
    assert "which is gone" in gabctl("generate", "-m", adapters, status=2).stderr
    assert gabctl("inspect", adapters, "--json").json["format"] == "adapters"
