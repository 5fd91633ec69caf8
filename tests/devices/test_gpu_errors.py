"""MLX's messages for a failing GPU, raised in the middle of a run."""

import pytest

from gabctl import ops
from tests.conftest import FIXTURES

METAL = "[METAL] Command buffer execution failed: "


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        (METAL + "Impacting Interactivity (0000000e)", "AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1"),
        (METAL + "Insufficient Memory (00000008)", "GPU ran out of memory"),
        ("[metal::malloc] Resource limit (499000) exceeded.", "GPU ran out of memory"),
        ("cudaMallocAsync(&data, size, stream) failed: out of memory", "GPU ran out of memory"),
        ("Can not find locations of CUDA headers, please set environment variable CUDA_HOME", "nvidia-cuda-runtime"),
        ("[malloc] Unable to allocate 4096 bytes.", "out of memory"),
        ("cublasLtMatmul(handle, desc) failed with code: 13.", "with code: 13). Run `gabctl doctor`"),
        ("Failed to compile kernel: no member\nin line 3.", "no member). Run `gabctl doctor`"),
        ("cudaGraphLaunch(exec, stream) failed: an illegal {memory} access", "illegal {memory} access). Run `gabctl"),
    ],
)
def test_a_failing_gpu_ends_a_run_with_advice_and_its_checkpoint_intact(gabctl, tmp_path, monkeypatch, message, advice):
    (tmp_path / "text.txt").write_text("To be, or not to be, that is the question.\n\n" * 200)
    run = "pretrain", "mini", "--from", FIXTURES / "tiny-moe", "--data", "text.txt", "--set", "train.steps=3"
    gabctl(*run, "--stop-after", 1)
    saved = {path: path.read_bytes() for path in tmp_path.glob("runs/mini/checkpoints/*/*")}

    def fail(*arguments):
        raise RuntimeError(message)

    with monkeypatch.context() as failing:
        failing.setattr(ops, "adamw", fail)
        assert advice in gabctl(*run, status=1).stderr
    assert saved
    assert {path: path.read_bytes() for path in tmp_path.glob("runs/mini/checkpoints/*/*")} == saved
    assert gabctl(*run, "--json").json["steps_run"] == 2
