"""What gabctl does differently for Metal, CUDA and macOS, which are pretended here."""

import fcntl
import os
import sys

import mlx.core as mx
import numpy as np
import pytest

from gabctl import files, ops
from gabctl.model import Batch, ModelConfig, Transformer, initial_weights


def test_tf32_is_on_for_bf16_work_alone_unless_the_user_has_chosen(monkeypatch):
    chosen, x = [], mx.ones((2, 2))
    monkeypatch.delenv("MLX_ENABLE_TF32", raising=False)
    monkeypatch.setattr(mx.config, "update", lambda *setting: chosen.append(setting))
    with ops.use_definitions():
        ops.linear(x, x, "bf16"), ops.linear(x, x, "f32")
        monkeypatch.setenv("MLX_ENABLE_TF32", "1")
        ops.linear(x, x, "f32")
    assert chosen == [("MLX_ENABLE_TF32", 1), ("MLX_ENABLE_TF32", 0)]


def test_metal_s_buffer_cache_is_limited_except_in_training(monkeypatch, uncompiled):
    limits = []
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 1000})
    monkeypatch.setattr(mx, "set_cache_limit", limits.append)
    ops.use_device("cpu")
    with ops.use_definitions():
        ops.accumulator(lambda weights: (weights["w"].sum(), {}))({"w": mx.ones(2)}, {})
        ops.decoder(lambda ids, _: ids)
    assert limits == [250, 1000, 250]


def test_on_cuda_a_checkpoint_is_written_from_copies(monkeypatch):
    weight = mx.array([1.5, -0.0, np.inf])
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    monkeypatch.setattr(mx.cuda, "is_available", lambda: True)
    values = ops.to_host(weight)
    assert values.tobytes() == ops.view(weight).tobytes() and not np.shares_memory(values, ops.view(weight))


def test_packed_rows_keep_the_attention_scores_of_one_block_at_a_time(uncompiled):
    config, ids = ModelConfig(vocab=8, dim=16, layers=16, heads=4, hidden=8, context=256), mx.zeros((1, 256), mx.int32)
    weights, one_block = initial_weights(config, 0), 4 * config.heads * 256 * 256
    with ops.use_definitions():
        gradients = mx.grad(lambda w: Transformer(config, w).token_losses(Batch(ids, ids, ids)).sum())(weights)
        held = mx.get_active_memory()
        mx.reset_peak_memory()
        mx.eval(gradients)
    assert mx.get_peak_memory() - held < config.layers * one_block


def test_the_experts_products_are_given_rows_without_gaps(monkeypatch, uncompiled):
    inputs, product = [], mx.gather_mm
    monkeypatch.setattr(mx, "gather_mm", lambda x, *rest, **options: inputs.append(x) or product(x, *rest, **options))
    adapted = ops.Adapted(mx.ones((4, 8, 8)), mx.ones((4, 2, 8)), mx.ones((4, 8, 2)))
    weights, x = ops.FeedForwardWeights(adapted, adapted, gate=adapted), mx.ones((40, 8))
    with ops.use_definitions():
        ops.mixture(x, mx.ones((4, 8)), weights, choices=2, precision="f32", residual=x)
    assert inputs and all(ops.view(rows).flags.c_contiguous for rows in inputs)


@pytest.mark.parametrize("supported", [True, False])
def test_macos_is_asked_to_flush_the_drive_where_the_file_system_can(tmp_path, monkeypatch, supported):
    calls = []

    def control(descriptor, command):
        calls.append(command)
        if not supported:
            raise OSError

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", "drive", raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("plain"))
    with files.write_whole(tmp_path / "file") as file:
        file.write(b"whole")
    assert calls == (["drive"] if supported else ["drive", "plain"]) * 2  # the file, then its folder
