import re

import pytest

from gabctl import formats
from gabctl.formats.flat import flat_size
from gabctl.model import GAB_1B
from tests.formats.helpers import DENSE, FAMILIES, MOE, fake_run, open_folder


def test_gab_1b_has_its_published_counts(gabctl, tmp_path):
    path = tmp_path / "gab1b.weights"
    with path.open("wb") as file:
        file.truncate(flat_size(GAB_1B))
    model = gabctl("inspect", path, "--json").json
    assert (model["parameters"], model["active_parameters"]) == (1_028_477_184, 107_752_704)
    assert (model["format"], model["dtype"], model["weight_bytes"]) == ("flat", "f32", 4_113_908_736)
    assert model["router"] is None
    assert re.search(r"memory +4\.3 GB", gabctl("inspect", path).text)


def test_a_long_context_is_not_counted_as_full(gabctl, tmp_path):
    folder = open_folder(tmp_path, max_position_embeddings=131_072)
    model = gabctl("inspect", folder, "--json").json
    assert (model["context"], model["cache_tokens"], model["cache_bytes"]) == (131_072, 4096, 4096 * 2 * 8 * 4)
    assert "of cache for 4,096 tokens" in gabctl("inspect", folder).text


@pytest.mark.parametrize("folder", FAMILIES, ids=lambda folder: folder.name)
@pytest.mark.parametrize("dtype", ["f32", "bf16", "q8", "q4"])
def test_the_memory_foretold_is_what_the_weights_take(gabctl, tmp_path, folder, dtype):
    foretold = gabctl("inspect", folder, "--json").json["memory_bytes_by_dtype"][dtype]
    gabctl("convert", folder, "model.safetensors", "--dtype", dtype, "--no-calibrate")
    model = gabctl("inspect", "model.safetensors", "--json").json
    arrays, _ = formats.read_tensors(tmp_path / "model.safetensors")
    assert model["dtype"] == dtype
    assert model["weight_bytes"] == sum(array.nbytes for array in arrays.values()) == foretold - model["cache_bytes"]


def test_a_vocabulary_and_a_shard_folder(gabctl, tmp_path):
    vocabulary = gabctl("inspect", DENSE / "vocab.json", "--json").json
    assert (vocabulary["kind"], vocabulary["size"]) == ("vocabulary", 384)
    (tmp_path / "text.txt").write_text("<|endoftext|>".join(f"Document {number}." for number in range(50)))
    made = gabctl("shard", "text.txt", "-v", DENSE, "-o", "shards", "--json").json
    shards = gabctl("inspect", "shards", "--json").json
    assert (shards["kind"], shards["tokens"]) == ("shards", made["tokens"])


def test_a_run_before_during_and_after_training(gabctl, tmp_path):
    assert "none saved yet" in gabctl("inspect", fake_run(tmp_path / "new")).text
    run = fake_run(tmp_path / "going", steps=["1", "2"])
    (run / "metrics.jsonl").write_text('{"step": 3, "tokens": 96, "loss": 5.5}\n{"step": 4, "tok')
    state = gabctl("inspect", run, "--json").json
    assert [state[name] for name in ("kind", "finished", "step", "loss", "checkpoints")] == ["run", False, 3, 5.5, 2]
    state = gabctl("inspect", fake_run(tmp_path / "done", final=MOE), "--json").json
    assert (state["finished"], state["parameters"]) == (True, 45_856)


@pytest.mark.parametrize(("keep_best", "final"), [("true", 2.0), ("false", 2.5)])
def test_a_score_is_that_of_the_very_weights(gabctl, tmp_path, keep_best, final):
    run = fake_run(tmp_path / "run", steps=["1", "4"], final=DENSE, recipe=f"[train]\nkeep_best = {keep_best}\n")
    lines = (
        f'{{"step": {step}, "tokens": 9, "val_loss": {loss}}}\n' for step, loss in enumerate([4.0, 3.0, 2.0, "null"])
    )
    (run / "metrics.jsonl").write_text("".join(lines) + '{"step": 5, "tokens": 9, "val_loss": 2.5}\n')
    for folder, loss in {run: final, run / "checkpoints/step-1": 3, run / "checkpoints/step-4": None}.items():
        assert gabctl("inspect", folder / "model.safetensors", "--json").json["val_loss"] == loss
