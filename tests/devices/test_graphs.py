"""What a GPU is given to do, seen in graphs that are built here and never run."""

import mlx.core as mx
import numpy as np
import pytest

from benchmarks.graphs import decode_step, kernels, pretended_gpu
from gabctl import ops
from gabctl.model import Batch, Transformer
from gabctl.ops.definitions.kv_cache import stack_of
from gabctl.train.recipe import load_recipe
from gabctl.train.step import Trainer
from tests.model.test_transformer import DENSE, GRANITE, IDS, stored_weights
from tests.ops.compare import assert_close
from tests.ops.test_decoding import decode, model_as


@pytest.fixture
def traces(monkeypatch):
    """An entry for each time that Python goes through the model, which under `mx.compile` is a compilation."""
    seen, forward = [], Transformer.__call__
    monkeypatch.setattr(Transformer, "__call__", lambda *arguments: seen.append(1) or forward(*arguments))
    with pretended_gpu():
        yield seen


@pytest.mark.parametrize("config", [DENSE, GRANITE], ids=["dense", "mixture"])
@pytest.mark.parametrize("dtype", ["bf16", "q4"])
def test_a_decode_step_is_as_many_kernels_for_eight_sequences_as_for_one(traces, config, dtype):
    model = model_as(config, dtype)
    alone = decode_step(model, 1)
    assert decode_step(model, 8).total() == alone.total()
    assert alone["Matmul"] + alone["QuantizedMatmul"] == (3 if config.experts else 4) * config.layers + 1


@pytest.mark.parametrize("config", [DENSE, GRANITE], ids=["dense", "mixture"])
def test_decoding_compiles_once_for_plain_steps_and_once_for_drafts_and_never_waits(traces, config):
    model = model_as(config, "bf16")
    caches, ids = [model.new_cache(), model.new_cache()], mx.array([1, 2])
    for _ in range(5):
        ids = model.extend(caches, ids, [1, 1]).argmax(axis=-1).astype(mx.int32)
    assert len(traces) == 1
    assert kernels(ids)["ArgReduce"] == 5  # all of them are still to be computed
    for counts in [3, 1], [2, 4], [4, 4]:
        model.extend(caches, mx.array(IDS[: sum(counts)]), counts, every_place=True)
    assert len(traces) == 2


def test_a_batch_that_dwindles_compiles_for_few_sizes_and_regroups_in_as_many_kernels(traces):
    model = model_as(DENSE, "bf16")
    caches, costs = [model.new_cache() for _ in range(32)], set()
    for count in range(32, 0, -1):
        stack = stack_of(caches[:count], mx.bfloat16)
        costs.add(kernels(stack.layers).total())
        model.extend(caches[:count], mx.array(IDS[:count]), [1] * count)
        stack.layers = [[mx.zeros_like(side) for side in sides] for sides in stack.layers]
        mx.eval(stack.layers)  # in place of the step, which cannot be run
    assert len(traces) == 10 and costs == {2 * DENSE.layers}


def test_spare_rows_change_no_logits():
    with ops.use_definitions():
        model = model_as(GRANITE, "f32")
        caches = [model.new_cache() for _ in range(5)]
        model.extend(caches, mx.array(IDS[:5]), [1] * 5)
        logits = model.extend(caches, mx.array(IDS[5:11]), [1, 1, 1, 1, 2], every_place=True)
        assert_close(logits[3], model.logits(IDS[[3, 8]])[1], 2e-5)
        assert_close(logits[4:], model.logits(IDS[[4, 9, 10]])[1:], 2e-5)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_training_step_is_queued_whole_before_a_result_is_read_and_does_not_compile_again(
    traces, monkeypatch, optimizer
):
    weights = {name: mx.array(values) for name, values in stored_weights(GRANITE).items()}
    trainer = Trainer(GRANITE, weights, load_recipe("mini", [f"optimizer.name={optimizer}"]))
    monkeypatch.setattr(Trainer, "_metrics", lambda *_: pytest.fail("read"))
    for step in range(1, 5):
        ids = mx.array(IDS[step:][:32].reshape(2, 16))
        with pytest.raises(pytest.fail.Exception):
            trainer.step([Batch(ids, ids)] * 2, lr=1 / step, seed=step)
        assert kernels(trainer.weights)["CumSum"] == 2 * step * GRANITE.layers  # no routing has been computed yet
    assert len(traces) == 2  # for a micro-batch that adds to gradients, and for one that has none to add to


def test_a_step_of_muon_that_is_not_finite_changes_nothing(backend, uncompiled):
    weights = {name: ops.own(values) for name, values in stored_weights(DENSE).items()}
    trainer = Trainer(DENSE, weights, load_recipe("mini", ["optimizer.name=muon", "train.precision=f32"]))
    batches = [Batch(mx.array(IDS[None, :8]), mx.array(IDS[None, 1:9]))]

    def everything():
        return np.concatenate(
            [np.ravel(x) for tree in (trainer.weights, *trainer.state.values()) for x in tree.values()]
        )

    assert trainer.step(batches, lr=0.01).applied
    before = everything()
    assert not trainer.step(batches, lr=0.01, total=np.nan).applied
    assert np.array_equal(everything(), before) and trainer.updates == 1
    assert trainer.step(batches, lr=0.01).applied
    assert np.isfinite(everything()).all() and not np.array_equal(everything(), before)


@pytest.mark.parametrize("dtype", ["bf16", "q8"])
def test_weights_joined_for_decoding_keep_their_values_and_lie_in_the_joined_matrix(dtype):
    with ops.use_definitions():
        model = model_as(DENSE, dtype)
        expected = np.array(model.logits(IDS[:4]))
        assert_close(model.extend([model.new_cache()], mx.array(IDS[:4]), [4], every_place=True), expected, 2e-2)
        weights = model.blocks[0].attention.weights
        query, key = (ops.view(getattr(weight, "codes", weight)) for weight in (weights.query, weights.key))
        assert key.ctypes.data == query.ctypes.data + query.nbytes
        assert np.array_equal(model.logits(IDS[:4]), expected)


def test_attention_as_written_for_cuda_gives_the_same_logits(monkeypatch):
    with ops.use_definitions():
        expected = decode(model_as(GRANITE, "f32"), [[1, 1], [1], [1, 1]])
        monkeypatch.setattr(mx.cuda, "is_available", lambda: True)
        assert_close(decode(model_as(GRANITE, "f32"), [[1, 1], [1], [1, 1]]), expected, 2e-5)
