"""Every published way of storing a model gives the same model."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

from gabctl import formats, ops
from gabctl.errors import InputError
from gabctl.formats.flat import flat_size
from gabctl.model import GAB_1B, GAB_100M
from tests.conftest import FIXTURES
from tests.formats.helpers import (
    DENSE,
    MOE,
    ROUTER_LAST,
    WIKIGPT,
    assert_gives_the_logits_of,
    assert_same_weights,
    described,
    expected,
    logits,
    published,
    published_arrays,
    sharded,
)


def stacked(arrays, turn=False):
    groups = {}
    for name, array in arrays.items():
        groups.setdefault(re.sub(r"experts\.\d+\.", "experts.", name), []).append(array)
    return {
        name: np.stack([part.T if turn else part for part in parts]) if len(parts) > 1 else parts[0]
        for name, parts in groups.items()
    }


def renamed(arrays, *replacements):
    for old, new in replacements:
        arrays = {re.sub(old, new, name): array for name, array in arrays.items()}
    return arrays


def test_a_router_after_its_experts_is_found_and_said(gabctl, tmp_path):
    path = shutil.copy(ROUTER_LAST, described(tmp_path / "model", MOE))
    assert_gives_the_logits_of(path, MOE)
    assert "each router after its experts" in gabctl("convert", path, "model.safetensors").stderr


@pytest.mark.parametrize("place", ["before", "after"])
def test_constant_biases_show_where_the_router_is(tmp_path, place):
    stored = formats.read_model(MOE)
    weights = {name: np.zeros((4, 48), "f4") if "bias" in name else weight for name, weight in stored.weights.items()}
    path = described(tmp_path, MOE) / "new.weights"
    stored = replace(stored, weights=weights)
    formats.write_flat(path, stored, place)
    (tmp_path / "new.weights.json").unlink()
    assert_same_weights(formats.read_model(path), stored)


@pytest.mark.parametrize(
    "change",
    [
        lambda arrays: arrays,
        stacked,
        lambda arrays: renamed(stacked(arrays, turn=True), (r"(up|down)_proj\.weight", r"\1_proj")),
        lambda arrays: renamed(arrays, ("router", "gate"), ("up_bias", "up_proj.bias")),
        lambda arrays: renamed(arrays, (r"mlp\.", "block_sparse_moe."), (r"router\.weight", "router")),
        lambda arrays: arrays | {"lm_head.weight": arrays["model.embed_tokens.weight"]},
    ],
    ids=["per expert", "stacked", "stacked in-out", "gate", "moe", "tied output"],
)
def test_a_mixture_loads_under_each_naming(gabctl, tmp_path, change, backend):
    folder = published(tmp_path / "model", MOE, change(published_arrays(MOE)), num_experts=None, num_local_experts=4)
    assert_gives_the_logits_of(folder, MOE)
    gabctl("convert", folder, "back.weights")
    assert (tmp_path / "back.weights").read_bytes() == (MOE / "model.weights").read_bytes()


def test_shards_load_through_their_index(tmp_path):
    assert_gives_the_logits_of(sharded(tmp_path, MOE), MOE)


@pytest.mark.parametrize("folder", [MOE, DENSE, WIKIGPT], ids=lambda folder: folder.name)
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_half_precision_files_load_as_they_are_stored(tmp_path, folder, dtype, backend):
    narrow = (lambda array: array.astype("f2")) if dtype == "f16" else (lambda array: ops.cast_part(array, "bf16"))
    half = {name: narrow(array) for name, array in published_arrays(folder).items()}
    config = {"model_type": "gift_of_gab"} if folder != WIKIGPT else {}
    path = published(tmp_path / "half", folder, half, **config)
    wide = published(tmp_path / "wide", folder, {name: ops.to_float32(array) for name, array in half.items()})
    assert formats.read_model(path).dtype == dtype
    assert_same_weights(formats.read_model(path), formats.read_model(wide))
    np.testing.assert_allclose(logits(path, folder, "f32"), logits(wide, folder), atol=1e-5)
    assert np.median(np.abs(logits(path, folder) - expected(folder)["logits"])) < 0.02


def test_a_header_without_padding_still_loads(tmp_path):
    path = published(tmp_path, MOE) / "model.safetensors"
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    path.write_bytes((length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" " + data[8 + length :])
    assert_gives_the_logits_of(path, MOE)


def test_the_authors_checkpoint_loads_without_its_optimizer_state(tmp_path):
    arrays = {name: array if "embed" in name else array.T.copy() for name, array in published_arrays(DENSE).items()}
    arrays = renamed(
        arrays,
        (r"embed_tokens\.weight", "tok_emb"),
        (r"model\.norm\.weight", "model.final_norm.gamma"),
        ("layers", "blocks"),
        (r"input_layernorm\.weight", "attn_norm.gamma"),
        (r"post_attention_layernorm\.weight", "mlp_norm.gamma"),
        (r"(?:self_attn|mlp)\.(\w+)_proj\.weight", r"W\1"),
        (r"mlp\.up_bias", "bias"),
    )
    arrays |= {"opt.tok_emb.m": np.zeros((384, 32), "f4"), "opt.step": np.array(7, "u8")}
    config = {"vocab_size": 384, "feature_dim": 32, "num_heads": 4, "num_blocks": 2, "rope_base": 10000, "context": 64}
    metadata = {"step": "7", "config": json.dumps(config | {"lr": 3e-4})}
    safetensors.numpy.save_file(arrays, tmp_path / "train.checkpoint", metadata)
    with pytest.raises(InputError, match="without a vocabulary"):
        formats.load_model(tmp_path)
    shutil.copy(DENSE / "vocab.json", tmp_path)
    assert_gives_the_logits_of(tmp_path, DENSE)


def test_weights_are_mapped_and_not_copied(tmp_path):
    for path in MOE, published(tmp_path, MOE):
        weights = formats.read_model(path).weights
        parts = [weights["model.embed_tokens.weight"], *weights["model.layers.1.mlp.experts.up_proj.weight"]]
        assert not any(part.flags.writeable or part.flags.owndata for part in parts)


@pytest.mark.parametrize(("config", "size"), [(GAB_1B, 4_113_908_736), (GAB_100M, 399_012_864)])
def test_a_published_shape_is_known_by_its_size_whatever_lies_beside_it(tmp_path, config, size):
    path = tmp_path / "bare.weights"
    with path.open("wb") as file:
        file.truncate(size)
    assert flat_size(config) == size
    assert formats.open_model_file(path).config == config
    for other in '{"editor": "vi"}', (DENSE / "config.json").read_text():
        (tmp_path / "config.json").write_text(other)
        assert formats.open_model_file(path).config == config


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "config.json").write_text((MOE / "config.json").read_text(), encoding, newline="\r\n")
    assert formats.read_config(tmp_path / "config.json") == formats.read_config(MOE / "config.json")


@pytest.mark.parametrize("name", ["f32.safetensors", "q4.safetensors", "flat.weights"])
def test_files_of_format_version_1_still_open(name):
    stored = formats.read_model(FIXTURES / "stored-models" / name)
    assert (stored.config.experts, stored.vocabulary.encode("abab").tolist()) == (2, [256, 256])
    assert stored.provenance.scores == {"step": 3}
    up = ops.to_float32(stored.weights["model.layers.0.mlp.experts.up_proj.weight"])
    np.testing.assert_allclose(up, np.arange(2 * 3 * 2).reshape(2, 3, 2) / 16, atol=0.03 if "q4" in name else 0)
