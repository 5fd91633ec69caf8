"""Folders for mlx-lm, loaded by it."""

import json
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from gabctl import formats, ops
from gabctl.model import tensors
from tests.exports.models import CASES, PROSE, random_model
from tests.exports.programs import load_mlx
from tests.formats.helpers import WIKIGPT

cache = pytest.importorskip("mlx_lm.models.cache", reason="needs the parity extra")


def logits_of_both(model, folder):
    """Theirs are made through the cache, in two steps."""
    ours, (theirs, tokenizer) = formats.load_model(model, "f32"), load_mlx(folder)
    ids = ours.vocabulary.encode(PROSE[:60]).tolist()
    assert tokenizer.encode(PROSE[:60]) == ids
    kept = cache.make_prompt_cache(theirs)
    steps = [theirs(mx.array([part]), cache=kept)[0].astype(mx.float32) for part in (ids[:-3], ids[-3:])]
    return np.array(ours.transformer.logits(ids))[:, : ours.vocabulary.size], np.concatenate(steps)


@pytest.mark.parametrize("case", [*CASES, "wikigpt"])
def test_every_family_has_gabctls_logits(gabctl, tmp_path, case):
    model = WIKIGPT if case == "wikigpt" else random_model(tmp_path, *CASES[case])
    printed = gabctl("convert", model, "out", "--to", "mlx").text
    assert ("--trust-remote-code" in printed) == case.startswith(("gab", "wikigpt"))
    np.testing.assert_allclose(*logits_of_both(model, tmp_path / "out"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", ["gab", "gab mixture", "gab of odd sizes", "llama 3", "granitemoe"])
def test_quantised_weights_go_in_as_they_are(gabctl, tmp_path, case):
    stored = formats.read_model(random_model(tmp_path, *CASES[case]))
    matrices = [name for name, tensor in tensors(stored.config).items() if tensor.is_matrix]
    mixed = {name: ops.cast(stored.weights[name], f"q{ops.CODE_BITS[n % 4]}") for n, name in enumerate(matrices)}
    formats.write_safetensors(tmp_path / "mixed.safetensors", replace(stored, weights=stored.weights | mixed))
    gabctl("convert", "mixed.safetensors", "out", "--to", "mlx")
    assert ("quantization" in json.loads((tmp_path / "out/config.json").read_text())) == ("odd" not in case)
    ours, theirs = logits_of_both("mixed.safetensors", tmp_path / "out")
    assert np.median(abs(ours - theirs)) < 0.03 * ours.std()  # mlx-lm computes in bf16


def test_what_mlx_lm_saved_from_an_export_is_not_replaced(gabctl, tmp_path):
    model = random_model(tmp_path, *CASES["llama"])
    gabctl("convert", model, "out", "--to", "mlx")
    pytest.importorskip("mlx_lm").convert("out", "mine")
    assert "not from a gabctl" in gabctl("convert", model, "mine", "--to", "mlx", "--force", status=2).stderr


def test_a_shape_that_mlx_lm_would_misread_is_refused(gabctl, tmp_path):
    model = random_model(tmp_path, "mixtral", {"experts": 4, "rope_scaling": ops.RopeScaling(8.0, 1.0, 4.0, 32)})
    assert "RoPE" in gabctl("convert", model, "out", "--to", "mlx", status=2).stderr
