import json
from pathlib import Path

import numpy as np
import pytest

from gabctl import formats, ops
from gabctl.model import tensors
from tests.formats.helpers import (
    DENSE,
    FAMILIES,
    MOE,
    ROUTER_LAST,
    assert_same_weights,
    expected,
    logits,
    open_folder,
    published,
    published_arrays,
)

Q4 = "q4.safetensors", "--dtype", "q4"


def error(model, folder):
    return np.square(logits(model, folder) - expected(folder)["logits"]).mean()


@pytest.mark.parametrize("folder", FAMILIES, ids=lambda folder: folder.name)
def test_q4_is_calibrated_unless_that_is_declined(gabctl, folder):
    gabctl("convert", folder, *Q4)
    gabctl("convert", folder, "plain.safetensors", "--dtype", "q4", "--no-calibrate")
    for name, calibrated in ("q4.safetensors", True), ("plain.safetensors", False):
        described = gabctl("inspect", name, "--json").json
        assert (described["dtype"], described["calibrated"]) == ("q4", calibrated)
        assert json.loads(formats.read_tensors(Path(name))[1]["gabctl"])["version"] == 1 + calibrated
    assert error("q4.safetensors", folder) < error("plain.safetensors", folder)


def test_the_same_bytes_come_from_any_number_of_threads(gabctl):
    for count in 1, 3:
        gabctl("convert", MOE, f"{count}.safetensors", "--dtype", "q4", "--threads", count)
    assert Path("1.safetensors").read_bytes() == Path("3.safetensors").read_bytes()


def test_neither_converting_again_nor_a_refusal_waits_for_calibration(gabctl):
    Path("text.txt").write_text("Some words of mine. " * 30)
    assert "Calibrating" in gabctl("convert", DENSE, *Q4).stderr
    again = gabctl("convert", DENSE, *Q4).stderr
    assert "nothing was written" in again and "Calibrating" not in again
    for other in [MOE, *Q4], [DENSE, *Q4, "--calibrate", "text.txt"], [DENSE, *Q4, "--no-calibrate"]:
        refusal = gabctl("convert", *other, status=2).stderr
        assert "--force" in refusal and "Calibrating" not in refusal


def test_the_users_text_conversations_or_shards_decide_the_rounding(gabctl):
    Path("text.txt").write_text("".join(f"Line {number} of {number**2}.\n" for number in range(400)))
    Path("chats.csv").write_text("ask,tell\nWhat is two and two?,Four.\n")
    gabctl("shard", "text.txt", "-v", DENSE, "-o", "shards")
    chats = "chats.csv", "--chat", "--prompt-field", "ask", "--reply-field", "tell"
    rounded = set()
    for data, is_short in (["text.txt"], False), (["shards"], False), (chats, True):
        assert ("fill it up" in gabctl("convert", DENSE, *Q4, "--force", "--calibrate", *data).stderr) == is_short
        rounded.add(formats.fingerprint(formats.read_model("q4.safetensors")))
    assert len(rounded) == 3


def test_text_that_would_not_be_used_is_refused(gabctl):
    Path("text.txt").write_text("Some words.")
    Path("empty.txt").touch()
    for options in ["--dtype", "q8"], ["--dtype", "q4", "--no-calibrate"]:
        refusal = gabctl("convert", DENSE, "out.safetensors", *options, "--calibrate", "text.txt", status=2)
        assert "--calibrate is for" in refusal.stderr
    for name in "empty.txt", "missing.txt":
        assert name in gabctl("convert", DENSE, *Q4, "--calibrate", name, status=2).stderr
    assert "--calibrate" in gabctl("convert", DENSE, *Q4, "--chat", status=2).stderr


def test_a_model_needs_no_vocabulary_and_may_have_its_own_template(gabctl, tmp_path):
    gabctl("convert", ROUTER_LAST, *Q4, "--config", MOE / "config.json", "--router", "after")
    assert formats.read_model("q4.safetensors").calibration
    gabctl("convert", open_folder(tmp_path / "open"), *Q4, "--force")
    assert formats.read_model("q4.safetensors").config.activation == "swiglu"


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
@pytest.mark.parametrize("options", [[], ["--calibrate", "text.txt"]])
def test_damaged_weights_are_refused(gabctl, tmp_path, name, options):
    Path("text.txt").write_text("Some words of mine. " * 400)
    arrays = published_arrays(DENSE)
    arrays[name][0] = np.nan
    assert "not finite" in gabctl("convert", published(tmp_path / "bad", DENSE, arrays), *Q4, *options, status=2).stderr


def test_mixed_bits_are_stored_run_and_never_rounded_again(gabctl, backend):
    stored = formats.read_model(MOE)
    matrices = [name for name, tensor in tensors(stored.config).items() if tensor.is_matrix]
    for number, name in enumerate(matrices):
        stored.weights[name] = ops.cast(stored.weights[name], f"q{ops.CODE_BITS[-1 - number % 4]}")
    formats.write_safetensors(Path("mixed.safetensors"), stored)
    described, arrays = (
        gabctl("inspect", "mixed.safetensors", "--json").json,
        formats.read_tensors(Path("mixed.safetensors"))[0],
    )
    assert (described["dtype"], described["weight_bytes"]) == ("q4", sum(array.nbytes for array in arrays.values()))
    gabctl("convert", "mixed.safetensors", *Q4)
    assert_same_weights(formats.read_model("q4.safetensors"), stored)
    np.testing.assert_array_equal(logits("q4.safetensors", MOE, "q4"), logits("mixed.safetensors", MOE))
    gabctl("convert", "mixed.safetensors", "wide.safetensors", "--dtype", "f32")
    np.testing.assert_allclose(logits("mixed.safetensors", MOE, "f32"), logits("wide.safetensors", MOE), atol=1e-5)
    assert np.median(np.abs(logits("mixed.safetensors", MOE) - logits("wide.safetensors", MOE))) < 0.02


def test_q4_on_loading_says_that_it_is_not_calibrated(gabctl):
    generate = "generate", "Hello", "--dtype", "q4", "--max-tokens", 1, "-m"
    assert "without calibration" in gabctl(*generate, DENSE).stderr
    gabctl("convert", DENSE, *Q4)
    assert "without calibration" not in gabctl(*generate, "q4.safetensors").stderr
