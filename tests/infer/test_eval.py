import json
import math
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from gabctl.data import Continuation, Document
from gabctl.formats import StoredModel, load_model, read_model, write_safetensors
from gabctl.infer.estimates import Ratio, mix
from gabctl.infer.scoring import score_documents, token_sizes
from gabctl.model import ModelConfig, Transformer, tensors
from gabctl.tokenizer import Chat, Message
from tests.conftest import FIXTURES, command
from tests.infer import models
from tests.infer.test_generate import lines

MOE, DENSE, WIKI = (FIXTURES / name for name in ("tiny-moe", "tiny-dense", "tiny-wikigpt"))
WORDS = ["the", "king", "river", "floods", "quick", "delta", "sleeps"]


def prose(words, seed=0):
    return " ".join(np.random.default_rng(seed).choice(WORDS, words))


def losses(model, ids, stride=64):
    """Each token's loss in the first window that reaches it."""
    found = {}
    for start in range(0, len(ids) - 1, stride):
        window = ids[start : start + 65]
        for position, row in enumerate(models.log_softmax(model, window[:-1]), 1):
            found.setdefault(start + position, -row[window[position]])
    return np.array(list(found.values()))


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.mark.parametrize("folder", [MOE, DENSE, WIKI])
def test_losses_match_the_fixtures(gabctl, backend, folder):
    expected = json.loads((folder / "expected.json").read_text())
    score = gabctl("eval", "-", "-m", folder, "--json", stdin=expected["text"]).json
    assert score["loss"] == pytest.approx(expected["loss"], abs=1e-4)
    assert score["perplexity"] == pytest.approx(math.exp(score["loss"]))
    assert score["tokens"] == len(expected["ids"]) - 1
    size = len(load_model(folder).vocabulary.decode(expected["ids"][1:]))
    assert score["bits_per_byte"] == pytest.approx(score["loss"] * score["tokens"] / size / math.log(2))


@pytest.mark.parametrize("stride", [64, 24, 1])
def test_every_token_after_the_first_is_scored_once(gabctl, stride):
    model = load_model(MOE)
    expected = losses(model, model.vocabulary.encode(prose(70)), stride)
    score = gabctl("eval", "-", "-m", MOE, "--stride", stride, "--json", stdin=prose(70)).json
    assert (score["tokens"], score["loss"]) == (len(expected), pytest.approx(expected.mean(), abs=1e-5))


@pytest.mark.parametrize("batch_tokens", [1, 200, 4096])
def test_padding_and_packing_leave_the_loss_alone(backend, batch_tokens):
    model, random = load_model(MOE), np.random.default_rng(0)
    documents = [random.integers(0, 256, size, np.int32) for size in (2, 30, 1, 65, 66, 9, 150, 20, 20)]
    sizes = token_sizes(model.vocabulary, markers=True)
    score = score_documents(model.transformer, [Document(d, None) for d in documents], sizes, batch_tokens=batch_tokens)
    assert score.loss.value == pytest.approx(np.concatenate([losses(model, d) for d in documents]).mean(), abs=1e-5)


@pytest.mark.parametrize("stride", [64, 24])
def test_a_document_in_sections_scores_as_it_does_whole(stride):
    model, random = load_model(MOE), np.random.default_rng(stride)
    sizes = token_sizes(model.vocabulary, markers=True)
    whole, sections = [], []
    for length in 1, 64, 65, 66, 129, 3000:
        whole.append(Document(ids := random.integers(0, 256, length, np.int32), None))
        first, *rest = np.split(ids, np.sort(random.integers(1, length + 1, 9)))
        sections += [Document(first, None), *(Continuation(part, None) for part in rest)]
    expected, found = (score_documents(model.transformer, given, sizes, stride=stride) for given in (whole, sections))
    for wanted, ratio in zip(expected, found, strict=True):
        assert (ratio.amounts == wanted.amounts).all() and (ratio.counts == wanted.counts).all()


def test_chat_scores_only_replies_from_a_file_or_from_shards(gabctl, tmp_path):
    model, pairs = load_model(MOE), [(prose(n, n), prose(30 - n, n)) for n in (2, 11, 26)]
    path = write_lines(tmp_path / "c.jsonl", [{"question": q, "answer": a} for q, a in pairs])
    encoded = [model.vocabulary.template.encode(Chat([Message("user", q), Message("assistant", a)])) for q, a in pairs]
    expected = np.concatenate([losses(model, ids)[scored[1:]] for ids, scored in encoded])
    score = gabctl("eval", path, "--chat", "-m", MOE, "--json").json
    assert (score["tokens"], score["loss"]) == (len(expected), pytest.approx(expected.mean(), abs=1e-5))
    other = write_lines(tmp_path / "other.jsonl", [{"question": "Who?", "answer": "He."}])
    gabctl("shard", other, "--val", path, "--chat", "-v", MOE, "-o", "data")
    assert gabctl("eval", "data", "-m", MOE, "--json").json == pytest.approx(score)
    assert "Shard the data again" in gabctl("eval", "data", "-m", WIKI, status=2).stderr


def test_a_run_is_scored_on_its_held_out_split_as_training_scored_it(gabctl, tmp_path):
    path = write_lines(tmp_path / "t.jsonl", [{"text": prose(40, seed)} for seed in range(40)])
    gabctl("shard", path, "-v", MOE, "-o", "data", "--val-fraction", 0.2)
    keys = "model.dim=32 model.layers=1 model.hidden=32 model.context=32 train.steps=2 train.tokens_per_step=64"
    sets = [word for key in [*keys.split(), "train.precision=f32"] for word in ("--set", key)]
    trained = gabctl("pretrain", "mini", "--data", "data", *sets, "--json").json
    assert gabctl("eval", "--json").json["loss"] == pytest.approx(trained["val_loss"], abs=1e-4)
    assert "Name the data" in gabctl("eval", "-m", MOE, status=2).stderr
    gabctl("shard", path, "-v", MOE, "-o", "data", "--val-fraction", 0.6, "--force")
    assert "has changed since" in gabctl("eval", status=2).stderr
    assert gabctl("eval", "data", "--json").json["tokens"] > 0
    gabctl("shard", path, "-v", MOE, "-o", "data", "--val-fraction", 0, "--force")
    assert "holds nothing out" in gabctl("eval", "data", status=1).stderr


def test_a_mixed_run_is_scored_by_its_shares_at_the_context_that_it_reached(gabctl, tmp_path):
    write_lines(tmp_path / "a.jsonl", [{"text": prose(40, seed)} for seed in range(40)])
    write_lines(tmp_path / "b.jsonl", [{"text": f"{seed**9} QZ{seed}!"} for seed in range(40)])
    for name in "ab":
        gabctl("shard", f"{name}.jsonl", "-v", MOE, "-o", name, "--val-fraction", 0.2)
    (tmp_path / "mix.toml").write_text(
        "[model]\ndim = 32\nlayers = 1\nheads = 2\nhidden = 32\ncontext = 64\n[data]\nmix = { a = 1, b = 3 }\n"
        '[train]\nsteps = 20\ntokens_per_step = 64\nprecision = "f32"\ncontext_schedule = [[0.0, 16]]\n'
        "[optimizer]\nlr = 0.01\n"
    )
    trained = gabctl("pretrain", "mix.toml", "--json").json
    assert gabctl("eval", "--json").json["loss"] == pytest.approx(trained["val_loss"], abs=1e-4)
    assert gabctl("eval", "a", "b", "--window", 16, "--json").json["loss"] != pytest.approx(
        trained["val_loss"], abs=0.05
    )


def peak_megabytes(*arguments):
    """A small process stands between, since Linux counts a parent's memory in its child's peak."""
    parent = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak = subprocess.check_output([sys.executable, "-c", parent, *command(*arguments, "--threads", 1)])
    return int(peak) / (1 << 20 if sys.platform == "darwin" else 1 << 10)


def test_memory_does_not_grow_with_the_text(gabctl, tmp_path, monkeypatch):
    monkeypatch.setattr(Transformer, "token_losses", lambda _, batch: mx.ones(batch.ids.shape))  # it would take minutes
    model, peaks = with_context(DENSE, tmp_path / "m.safetensors", 4096), []
    for megabytes in 0, 8, 24:  # the first loads the compiled tokenizer
        (tmp_path / "t.txt").write_text(prose(9000) * (1 + 20 * megabytes))
        tracemalloc.start()
        gabctl("eval", "t.txt", "-m", model)
        peaks.append(tracemalloc.get_traced_memory()[1] >> 20)
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 8


def test_characters_that_the_vocabulary_lacks_cost_eight_bits_a_byte(gabctl, tmp_path):
    text = "The quick delta floods " * 9 + "河水"
    stand_ins = gabctl("eval", "-", "-m", WIKI, "--json", stdin=text.replace("河水", "\n\n")).json
    result, tokens = gabctl("eval", "-", "-m", WIKI, "--json", stdin=text), len(text) - 1
    assert result.json["loss"] == pytest.approx(stand_ins["loss"] + 6 * math.log(256) / tokens)
    assert result.json["bits_per_byte"] == pytest.approx(result.json["loss"] * tokens / (tokens + 4) / math.log(2))
    assert "lacks 2 " in result.stderr
    assert "lacks 200 " in gabctl("eval", "-", "-m", WIKI, stdin="河水" * 100, status=2).stderr
    (tmp_path / "train.txt").write_text("The quick delta floods " * 900)
    (tmp_path / "val.txt").write_text(text)
    gabctl("shard", "train.txt", "--val", "val.txt", "-v", WIKI, "-o", "data")
    assert (
        gabctl("eval", "data", "-m", WIKI, "--json").json == gabctl("eval", "-", "-m", WIKI, "--json", stdin=text).json
    )


def with_context(folder, path, context):
    stored = read_model(folder)
    write_safetensors(path, replace(stored, config=replace(stored.config, context=context)))
    return path


def test_a_long_context_is_scored_in_windows_of_ordinary_length(gabctl, tmp_path):
    def loss(context, *flags):
        path = with_context(DENSE, tmp_path / "m.safetensors", context)
        return gabctl("eval", "-", "-m", path, *flags, "--json", stdin=prose(2000)).json["loss"]

    assert loss(131_072) == loss(4096) != loss(131_072, "--window", 64) == loss(64)
    assert "--window must be" in gabctl("eval", "-", "-m", DENSE, "--window", 65, stdin="ab", status=2).stderr


@pytest.mark.parametrize(("context", "spare_rows"), [(64, 0), (48, 0), (80, 0), (64, 40)])
def test_a_second_model_gets_its_divergence_from_the_first(gabctl, tmp_path, backend, context, spare_rows):
    stored = read_model(DENSE)
    table = stored.weights["model.embed_tokens.weight"]
    weights = stored.weights | {"model.embed_tokens.weight": np.concatenate([table, table[:spare_rows]])}
    config = replace(stored.config, context=context, vocab=len(table) + spare_rows)
    write_safetensors(tmp_path / "b.safetensors", replace(stored, config=config, weights=weights))
    (tmp_path / "t.txt").write_text(prose(90))
    ids, window = stored.vocabulary.encode(prose(90))[:-1], min(context, 64)
    a, b = (
        np.concatenate([models.log_softmax(model, ids[at : at + window]) for at in range(0, len(ids), window)])
        for model in (load_model(MOE), load_model("b.safetensors"))
    )
    b = b[:, : len(table)] - np.logaddexp.reduce(b[:, : len(table)], axis=1, keepdims=True)
    first, second, same = lines(gabctl("eval", "t.txt", "-m", MOE, "-m", "b.safetensors", "-m", MOE, "--json"))
    assert second["kl"] == pytest.approx((np.exp(a) * (a - b)).sum(axis=1).mean(), abs=1e-5)
    assert second["top_agreement"] == pytest.approx((a.argmax(axis=1) == b.argmax(axis=1)).mean())
    assert (same["kl"], same["top_agreement"]) == (0, 1) and "kl" not in first
    for result in first, second:
        alone = gabctl("eval", "t.txt", "-m", result["model"], "--json").json
        for key in "loss", "bits_per_byte", "tokens":
            assert result[key] == pytest.approx(alone[key], abs=1e-5)


def test_divergence_holds_the_logits_of_few_tokens_at_once(gabctl, tmp_path):
    config = ModelConfig(vocab=152_000, dim=2, layers=1, heads=1, hidden=2, context=2048)
    weights = {name: np.ones(tensor.shape, np.float32) for name, tensor in tensors(config).items()}
    write_safetensors(tmp_path / "m.safetensors", StoredModel(config, weights, load_model(MOE).vocabulary))
    (tmp_path / "t.txt").write_text(prose(200))
    whole = 2 * len(load_model(MOE).vocabulary.encode(prose(200))) * config.vocab * 4 / 2**20  # both models' logits
    assert peak_megabytes("eval", "t.txt", "-m", "m.safetensors", "-m", "m.safetensors") < whole


def test_limits_and_empty_or_broken_scores_fail(gabctl, tmp_path):
    run, text = ("eval", "-", "-m", DENSE), prose(20)
    score = gabctl(*run, "--json", stdin=text).json
    for flag, key in ("--max-loss", "loss"), ("--max-bits-per-byte", "bits_per_byte"):
        gabctl(*run, flag, score[key] + 1e-6, stdin=text)
        assert "above the limit" in gabctl(*run, flag, score[key] - 1e-6, stdin=text, status=1).stderr
    assert gabctl(*run, "--json", stdin="a", status=1).json["loss"] is None
    assert "--stride must be" in gabctl(*run, "--stride", 65, stdin=text, status=2).stderr
    stored = read_model(DENSE)
    stored.weights["model.norm.weight"] = np.full(stored.config.dim, np.nan, np.float32)
    write_safetensors(tmp_path / "m.safetensors", stored)
    assert "not finite" in gabctl("eval", "-", "-m", "m.safetensors", stdin=text, status=1).stderr


def test_standard_errors_are_the_textbook_ones_for_equal_units():
    a, b = np.random.default_rng(0).standard_normal((2, 40))
    first, second = Ratio(a * 5, np.full(40, 5)), Ratio((a + b / 9) * 5, np.full(40, 5))
    assert first.estimate() == pytest.approx((a.mean(), a.std(ddof=1) / 40**0.5))
    assert second.minus(first) == pytest.approx((b.mean() / 9, b.std(ddof=1) / 9 / 40**0.5))


def test_a_mix_has_the_mean_and_error_of_a_stratified_sample():
    a, b = np.random.default_rng(0).standard_normal((2, 400))
    parts = Ratio(a * 9, np.full(400, 9)), Ratio(b + 50, np.ones(400)), Ratio(np.zeros(3), np.zeros(3))
    value, error = mix(parts, [1, 3, 4]).estimate()
    assert value == pytest.approx((a.mean() + 3 * (b.mean() + 50)) / 4)
    assert error == pytest.approx(math.hypot(a.std(ddof=1), 3 * b.std(ddof=1)) / 4 / 400**0.5, rel=1e-3)


def test_models_are_compared_with_the_first(gabctl, tmp_path):
    (tmp_path / "t.txt").write_text(prose(2000))
    gabctl("convert", MOE, "rounded.safetensors", "--dtype", "bf16")
    run = "eval", "t.txt", "-m", MOE, "-m", "rounded.safetensors", "-m", WIKI
    first, rounded, characters = lines(gabctl(*run, "--json"))
    assert rounded["loss_difference"] == pytest.approx(rounded["loss"] - first["loss"])
    assert 0 < rounded["loss_difference_standard_error"] < first["loss_standard_error"] / 5
    assert not {"loss_difference", "kl"} & set(characters) and characters["bits_per_byte_difference_standard_error"] > 0
    table = gabctl(*run).text
    assert f"{first['loss']:.4f} ± {first['loss_standard_error']:.4f}" in table
    assert f"{rounded['loss_difference']:+.4f} ± " in table
    assert "read only once" in gabctl("eval", "-", "-m", MOE, "-m", WIKI, stdin="ab", status=2).stderr
