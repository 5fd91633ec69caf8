import json
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from gabctl import formats, ops
from gabctl.formats.flat import FLAT
from gabctl.formats.safetensors.model import SAFETENSORS
from gabctl.model import ModelConfig, tensors
from tests.formats.helpers import (
    DENSE,
    FAMILIES,
    MOE,
    ROUTER_LAST,
    assert_gives_the_logits_of,
    assert_same_weights,
    described,
    expected,
    files_in,
    logits,
    published,
    published_arrays,
)


@pytest.mark.parametrize("folder", [MOE, DENSE], ids=lambda folder: folder.name)
def test_flat_goes_to_safetensors_and_back_to_the_same_bytes(gabctl, folder):
    gabctl("convert", folder / "model.weights", "there.safetensors")
    result = gabctl("convert", "there.safetensors", "back.weights", "--json").json
    assert Path("back.weights").read_bytes() == (folder / "model.weights").read_bytes()
    size = Path("back.weights").stat().st_size
    wanted = {"path": "back.weights", "format": "flat", "dtype": "f32", "bytes": size, "written": True}
    assert result == wanted | {"differences": [], "commands": []}
    assert_gives_the_logits_of("back.weights", folder)


@pytest.mark.parametrize("folder", FAMILIES, ids=lambda folder: folder.name)
def test_a_safetensors_file_describes_itself(gabctl, folder):
    gabctl("convert", folder, "alone.safetensors")
    assert_gives_the_logits_of("alone.safetensors", folder)
    assert formats.find_vocabulary("alone.safetensors").fingerprint == formats.find_vocabulary(folder).fingerprint


def test_safetensors_has_the_published_names_and_layout(gabctl):
    gabctl("convert", MOE, "model.safetensors")
    arrays, flat = safetensors.numpy.load_file("model.safetensors"), np.fromfile(MOE / "model.weights", "<f4")
    block = ["input_layernorm.weight", "post_attention_layernorm.weight", "mlp.router.weight"]
    block += [f"self_attn.{letter}_proj.weight" for letter in "qkvo"]
    block += [f"mlp.experts.{e}.{part}" for e in range(4) for part in ("up_proj.weight", "up_bias", "down_proj.weight")]
    names = {f"model.layers.{layer}.{name}" for layer in range(2) for name in block}
    assert set(arrays) == names | {"model.embed_tokens.weight", "model.norm.weight"}
    second_head = flat[384 * 32 + 32 + 4 * 32 * 16 :]
    np.testing.assert_array_equal(arrays["model.layers.0.self_attn.q_proj.weight"][16:].T.ravel(), second_head[:512])


@given(
    heads=st.integers(1, 3),
    head_dim=st.sampled_from([2, 6]),
    dim=st.integers(1, 20),
    hidden=st.integers(1, 40),
    experts=st.sampled_from([0, 2, 11]),
    router=st.sampled_from(["before", "after"]),
)
def test_any_bits_of_any_shape_survive_the_round_trip(tmp_path_factory, router, **shape):
    folder, config = tmp_path_factory.mktemp("trip"), ModelConfig(vocab=5, layers=2, context=8, **shape)
    data = np.random.default_rng(0).bytes(4 * sum(tensor.size for tensor in tensors(config).values()))
    (folder / "any.weights").write_bytes(data)
    source = formats.open_model_file(folder / "any.weights", config=config, router=router)
    formats.convert(source, folder / "any.safetensors", SAFETENSORS)
    assert not formats.convert(source, folder / "any.safetensors", SAFETENSORS).written
    formats.convert(formats.open_model_file(folder / "any.safetensors"), folder / "back.weights", FLAT, router=router)
    assert (folder / "back.weights").read_bytes() == data
    assert formats.open_model_file(folder / "back.weights").router == (router if config.experts else None)


def test_router_tells_of_a_flat_source_or_else_of_the_flat_output(gabctl):
    gabctl("convert", ROUTER_LAST, "first.weights", "--config", MOE / "config.json", "--router", "after")
    assert Path("first.weights").read_bytes() == (MOE / "model.weights").read_bytes()
    gabctl("convert", "first.weights", "model.safetensors", "-v", MOE)
    gabctl("convert", "model.safetensors", "last.weights", "--router", "after")
    assert Path("last.weights").read_bytes() == ROUTER_LAST.read_bytes()
    assert_gives_the_logits_of("last.weights", MOE)


@pytest.mark.parametrize("folder", FAMILIES, ids=lambda folder: folder.name)
@pytest.mark.parametrize(("dtype", "error"), [("bf16", 0.02), ("q8", 0.03), ("q4", 0.3)])
def test_a_stored_precision_equals_the_same_one_chosen_on_loading(gabctl, folder, dtype, error, backend):
    gabctl("convert", folder, "small.safetensors", "--dtype", dtype, "--no-calibrate")
    stored = formats.read_model("small.safetensors")
    for name, tensor in tensors(stored.config).items():
        assert ops.dtype_of(stored.weights[name]) == (dtype if tensor.is_matrix else "f32")
    np.testing.assert_array_equal(logits("small.safetensors", folder), logits(folder, folder, dtype))
    assert 0 < np.median(np.abs(logits("small.safetensors", folder) - expected(folder)["logits"])) < error


@pytest.mark.parametrize("bits", [8, 4])
def test_mlx_reads_our_quantised_layout(gabctl, bits):
    gabctl("convert", DENSE, "small.safetensors", "--dtype", f"q{bits}", "--no-calibrate")
    arrays, name = mx.load("small.safetensors"), "model.layers.0.mlp.down_proj"
    scales, biases = (arrays[f"{name}.{side}"].astype(mx.float32) for side in ("scales", "biases"))
    original = published_arrays(DENSE)[f"{name}.weight"]
    values = mx.dequantize(arrays[f"{name}.weight"], scales, biases, 64, bits)
    np.testing.assert_allclose(np.array(values), original, atol=np.ptp(original) / (2**bits - 1))


def test_widening_a_quantised_model_keeps_its_values_and_says_so(gabctl):
    gabctl("convert", MOE, "small.safetensors", "--dtype", "q4", "--no-calibrate")
    assert "keeps that loss" in gabctl("convert", "small.safetensors", "wide.weights").stderr
    assert_same_weights(formats.read_model("wide.weights"), formats.read_model("small.safetensors"))


@pytest.mark.parametrize("beside", [True, False])
def test_the_published_safetensors_is_recognised_as_the_same(gabctl, tmp_path, beside):
    published(tmp_path, MOE)
    shutil.copy(MOE / "model.weights", "gab.weights")
    if not beside:
        Path("config.json").unlink()
    before = files_in(tmp_path)
    options = [] if beside else ["--config", MOE / "config.json"]
    assert "same tensors" in gabctl("convert", "gab.weights", "model.safetensors", *options).stderr
    assert "same tensors" in gabctl("convert", "model.safetensors", "gab.weights", *options).stderr
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    "output", [["out.weights"], ["out.safetensors", "--dtype", "q8"], ["out", "--to", "transformers"]]
)
def test_converting_again_does_nothing_and_another_model_needs_force(gabctl, tmp_path, output):
    arrays = published_arrays(MOE)
    arrays["model.norm.weight"][-1] += 1
    other = published(tmp_path / "other", MOE, arrays)
    gabctl("convert", MOE, *output)
    before = files_in(tmp_path)
    assert gabctl("convert", MOE, *output, "--json").json["written"] is False
    assert "--force" in gabctl("convert", other, *output, status=2).stderr
    assert files_in(tmp_path) == before
    gabctl("convert", other, *output, "--force")
    assert formats.read_model(output[0]).weights["model.norm.weight"][-1] == arrays["model.norm.weight"][-1]


def test_a_flat_file_with_the_other_router_place_is_not_the_same(gabctl):
    gabctl("convert", MOE, "model.safetensors")
    gabctl("convert", "model.safetensors", "out.weights")
    gabctl("convert", "model.safetensors", "out.weights", "--router", "after", status=2)


def test_adding_a_vocabulary_is_not_mistaken_for_nothing_to_do(gabctl):
    source = ROUTER_LAST, "model.safetensors", "--config", MOE / "config.json"
    gabctl("convert", *source)
    assert "not this vocabulary" in gabctl("convert", *source, "-v", MOE, status=2).stderr


def test_an_input_is_never_replaced(gabctl, tmp_path):
    gabctl("convert", MOE, "export", "--to", "transformers")
    Path("link.safetensors").symlink_to("export/model.safetensors")
    before = files_in(tmp_path)
    for output in ["export/model.safetensors"], ["link.safetensors"], ["export", "--to", "transformers"]:
        assert "also an input" in gabctl("convert", "export", *output, "--force", status=2).stderr
    gabctl("convert", DENSE, "export/model.safetensors", "-v", "export", "--force", status=2)
    assert files_in(tmp_path) == before


def test_force_replaces_only_what_an_export_wrote(gabctl, tmp_path):
    gabctl("convert", MOE, "export", "--to", "transformers")
    Path("export/notes.txt").write_text("mine")
    gabctl("convert", DENSE, "export", "--to", "transformers", "--force")
    assert Path("export/notes.txt").read_text() == "mine"
    assert json.loads(Path("export/config.json").read_text())["intermediate_size"] == 128

    theirs = described(tmp_path / "theirs", MOE)
    before = files_in(theirs)
    assert (
        "not from a gabctl export"
        in gabctl("convert", DENSE, theirs, "--to", "transformers", "--force", status=2).stderr
    )
    assert files_in(theirs) == before
