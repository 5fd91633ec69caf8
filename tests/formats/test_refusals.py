"""Bad input gets one clear error, and leaves no output."""

import errno
import json
import os
import pickle
import re
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gabctl import formats
from gabctl.errors import InputError
from gabctl.formats.safetensors.model import SAFETENSORS
from tests.conftest import FIXTURES
from tests.formats.helpers import DENSE, MOE, WIKIGPT, described, files_in, published, published_arrays, sharded

OUTPUTS = [["out.safetensors"], ["out.weights"], ["out", "--to", "transformers"]]


@pytest.fixture
def refused(gabctl, tmp_path):
    def run(source, *output, status=2):
        before = files_in(tmp_path)
        result = gabctl("convert", source, *(output or ["out.safetensors"]), "--quiet", status=status)
        assert files_in(tmp_path) == before
        assert result.stderr.startswith("error: ") and len(result.stderr.splitlines()) <= 2 and not result.stdout
        return result.stderr

    return run


@pytest.fixture(params=["flat", "safetensors", "pytorch"])
def weights(request, tmp_path):
    if request.param == "safetensors":
        return published(tmp_path / "model", MOE) / "model.safetensors"
    source = MOE / "model.weights" if request.param == "flat" else WIKIGPT / "pytorch_model.bin"
    return shutil.copyfile(source, described(tmp_path / "model", source.parent) / source.name)


@pytest.mark.parametrize("kept", [5, 200, 100_000, -1])
def test_a_cut_off_file(refused, weights, kept):
    weights.write_bytes(weights.read_bytes()[:kept])
    assert re.search(f"{weights.name}.*cut off", refused(weights))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 4113908736\n", "git lfs pull"),
        ("<!DOCTYPE html>\n<title>Sign in</title>", "web page"),
        ("", "empty"),
    ],
)
def test_what_a_failed_download_leaves(refused, weights, content, cause):
    weights.write_text(content)
    assert cause in refused(weights.parent)


def test_a_size_that_fits_no_config_gives_both_numbers(refused, tmp_path):
    shutil.copy(MOE / "model.weights", "bare.weights")
    assert re.search("183,424 bytes.*4,113,908,736.*399,012,864", refused("bare.weights"))
    described(tmp_path, DENSE)
    assert re.search("183,424 bytes.*config.json needs 149,120", refused("bare.weights"))


@pytest.mark.parametrize(
    "values", [np.random.default_rng(0).normal(size=45_856), np.zeros(45_856), np.full(45_856, np.nan)]
)
def test_a_mixture_that_fits_neither_router_place(refused, gabctl, tmp_path, values):
    values.astype("<f4").tofile(described(tmp_path, MOE) / "odd.weights")
    assert re.search(
        r"(?s)score \S+ with the router before.* and \S+ with.*--router before\|after", refused("odd.weights")
    )
    gabctl("convert", "odd.weights", "out.safetensors", "--router", "after")


def test_a_vocabulary_larger_than_the_models(refused, tmp_path):
    large = FIXTURES / "shakespeare-1000.vocab.json"
    assert re.search("1,000 ids.*384", refused(MOE, "out.safetensors", "-v", large))
    shutil.copyfile(large, published(tmp_path / "model", MOE) / "vocab.json")
    assert re.search("vocab.json has 1,000 ids.*384", refused("model"))


@pytest.mark.parametrize("weights_name", ["model.safetensors", "pytorch_model.bin", "tf_model.h5"])
@pytest.mark.parametrize(
    "config",
    [
        json.loads((DENSE / "config.json").read_text()) | {"model_type": "gemma"},
        json.loads((WIKIGPT / "config.json").read_text()) | {"model_type": "gpt2"},
    ],
    ids=lambda config: config["model_type"],
)
def test_another_architecture_is_named(refused, tmp_path, config, weights_name):
    folder = tmp_path / "model"
    formats.write_tensors(folder / weights_name, {"wte.weight": np.zeros((2, 2), "f4")})
    (folder / "config.json").write_text(json.dumps(config))
    assert f'a "{config["model_type"]}" model' in refused(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mlp_bias": False}, "earlier Gab 100M"),
        ({"rope_style": "half"}, "earlier Gab 100M"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_attention_heads": 5}, "multiple of its heads"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"intermediate_size": 64}, r"has the shape \[.*\], but the config needs"),
        ({"num_hidden_layers": 1}, r"Left over: model\.layers\.1\."),
    ],
)
def test_a_config_that_does_not_fit(refused, tmp_path, change, cause):
    assert re.search(cause, refused(published(tmp_path / "model", DENSE, **change)))


def test_tensors_missing_or_left_over_are_listed(refused, tmp_path):
    arrays = published_arrays(MOE)
    arrays["model.layers.1.mlp.experts.2.w9"] = arrays.pop("model.layers.1.mlp.experts.2.up_bias")
    arrays["model.layers.0.mlp.gate.weight"] = arrays["model.layers.0.mlp.router.weight"]
    arrays["lm_head.weight"] = arrays["model.embed_tokens.weight"] + 1
    missing, left_over = refused(published(tmp_path / "model", MOE, arrays)).split("Left over:")
    assert "Missing: model.layers.1.mlp.experts.2.up_bias." in missing
    assert all(name in left_over for name in ("experts.2.w9", "layers.0.mlp.gate.weight", "lm_head.weight"))


@pytest.mark.parametrize(
    "change", [lambda scales: None, lambda scales: scales.view("f2"), lambda scales: scales.repeat(2, 1)]
)
def test_another_kind_of_quantisation(refused, gabctl, tmp_path, change):
    gabctl("convert", DENSE, "q4.safetensors", "--dtype", "q4")
    arrays, _ = formats.read_tensors(tmp_path / "q4.safetensors")
    if (scales := change(arrays.pop("model.embed_tokens.scales"))) is not None:
        arrays["model.embed_tokens.scales"] = scales
    assert "not quantised as gabctl does it" in refused(published(tmp_path / "model", DENSE, arrays))


def test_an_index_reaches_only_shards_that_lie_beside_it(refused, tmp_path):
    folder = sharded(tmp_path / "model", MOE)
    (folder / "model-00002-of-00002.safetensors").rename("outside.safetensors")
    assert "model-00002-of-00002.safetensors is missing" in refused(folder)
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-00002-of-00002", "../outside"))
    assert "not a safetensors file beside it" in refused(folder)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made-by-the-pickle",)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_calls_anything_else_is_not_run(refused, tmp_path, zipped):
    path, data = described(tmp_path / "model", WIKIGPT) / "pytorch_model.bin", pickle.dumps({"a": MakesAFolder()})
    if zipped:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("model/data.pkl", data)
    else:
        path.write_bytes(data)
    assert ("mkdir" if zipped else "no other pickle") in refused(path)


@pytest.mark.parametrize("source", [WIKIGPT / "pytorch_model.bin", FIXTURES / "stored-models/q4.safetensors"])
@settings(max_examples=150)
@given(damage=st.dictionaries(st.integers(0, 4000), st.integers(0, 255), min_size=1, max_size=3))
def test_a_damaged_header_is_refused_or_harmless(tmp_path_factory, source, damage):
    path, data = described(tmp_path_factory.mktemp("damaged"), WIKIGPT) / source.name, bytearray(source.read_bytes())
    for place, byte in damage.items():
        data[place] = byte
    path.write_bytes(data)
    try:
        formats.convert(formats.open_model_file(path), path.with_name("out.safetensors"), SAFETENSORS)
    except InputError as error:
        assert path.name in str(error)
    else:
        assert formats.read_model(path.with_name("out.safetensors")).config.layers in (1, 2)


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_disk_that_is_too_full_to_start(refused, monkeypatch, output):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert re.search(f"^error: {output[0]}: the disk has 1,000 bytes free", refused(MOE, *output, status=1))


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("existing", [False, True])
def test_a_disk_that_fills_up_halfway(refused, gabctl, monkeypatch, output, existing):
    def write(descriptor, data, offset, real=os.pwrite):
        if offset > 100_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(descriptor, data, offset)

    if existing:
        gabctl("convert", DENSE, *output)
    monkeypatch.setattr(os, "pwrite", write)
    assert f"{output[0]}: No space left" in refused(MOE, *output, "--force", status=1)


@pytest.mark.parametrize(
    ("source", "output", "cause"),
    [
        (WIKIGPT, ["out.weights"], "WikiGPT"),
        (MOE, ["out.weights", "--dtype", "bf16"], "only float32"),
        (MOE, ["out", "--to", "transformers", "--dtype", "q8"], "cannot load gabctl's q8"),
        (FIXTURES / "stored-models/q4.safetensors", ["out", "--to", "transformers"], "cannot load gabctl's q4"),
        (FIXTURES / "tiny-moe-router-last.weights", [*OUTPUTS[2], "--config", MOE / "config.json"], "-v VOCAB"),
        (MOE, ["out.onnx"], "names no format that gabctl writes"),
        (MOE / "logits.npy", [], "not a model file"),
    ],
)
def test_a_conversion_that_cannot_be_done(refused, source, output, cause):
    assert cause in refused(source, *output)


def test_a_newer_format_version(refused, gabctl):
    formats.write_tensors(Path("new.safetensors"), published_arrays(MOE), {"gabctl": '{"version": 3}'})
    gabctl("convert", MOE, "new.weights")
    Path("new.weights.json").write_text('{"version": 3}')
    for name in "new.safetensors", "new.weights":
        assert re.search("version 3.*Upgrade gabctl", refused(name))
