from dataclasses import replace
from importlib import import_module

import mlx.core as mx
import pytest

from gabctl import checkup, ops
from gabctl.checkup import numbers, speed
from gabctl.errors import GabError
from gabctl.installing import pip_command
from gabctl.ops.cpu.runtime.autodiff import decoding


def spoil(monkeypatch, owner, name, error):
    """Make one operation's result, or the first of its results, too large by `error`."""
    right = getattr(owner, name)

    def larger(x):  # a decode step takes only the results of operations
        return ops.scale(x, 1 + 2 * error) if decoding() else x + error

    def wrong(*arguments, **options):
        result = right(*arguments, **options)
        return (larger(result[0]), *result[1:]) if isinstance(result, tuple) else larger(result)

    monkeypatch.setattr(owner, name, wrong)


def test_a_sound_machine_passes(gabctl):
    report = gabctl("doctor", "--device", "cpu", "--threads", 1, "--json").json
    assert report["passed"]
    assert (report["device"], report["threads"]) == ("cpu", 1)
    assert report["memory"] > 2**30
    assert [check["passed"] for check in report["checks"]] == [True] * 5


def test_speeds_are_measured_for_training_a_prompt_and_decoding(gabctl, monkeypatch):
    monkeypatch.setattr(speed, "CONFIG", replace(numbers.sample()[0], context=1024))
    monkeypatch.setattr(speed, "SECONDS", 0)
    speeds = gabctl("doctor", "--speed", "--json").json["speeds"]
    assert [found["job"].split(" in ")[0] for found in speeds] == ["training", *["a prompt", "decoding"] * 2]
    assert all(found["device"] == "cpu" and found["tokens_per_second"] > 1 for found in speeds)


@pytest.mark.parametrize("name", ["norm", "attention", "mixture", "cross_entropy"])
def test_an_operation_that_is_wrong_on_every_device_fails(gabctl, monkeypatch, name):
    spoil(monkeypatch, ops, name, 0.2)
    result = gabctl("doctor", "--device", "cpu", status=1)
    assert "training in f32   WRONG" in result.text
    assert "computes wrong numbers" in result.stderr


@pytest.mark.parametrize("error", [0.002, float("nan")])
def test_a_kernel_that_is_slightly_wrong_or_not_finite_fails(gabctl, monkeypatch, error):
    spoil(monkeypatch, import_module("gabctl.ops.cpu.linear"), "linear", error)
    checks = gabctl("doctor", "--device", "cpu", "--json", status=1).json["checks"]
    assert not next(check for check in checks if check["name"] == "decoding in f32")["passed"]


def test_a_gpu_run_is_stopped_by_one_wrong_gradient(monkeypatch):
    name, accumulator = "model.layers.0.mlp.experts.down_proj.weight", ops.accumulator

    def wrong_accumulator(objective):
        def add(*arguments):
            report, totals = accumulator(objective)(*arguments)
            return report, totals | {name: mx.roll(totals[name], 1, axis=0)}

        return add

    monkeypatch.setattr(ops, "current_device", lambda: "gpu")
    checkup.require_right_numbers("bf16")
    monkeypatch.setattr(ops, "accumulator", wrong_accumulator)
    with pytest.raises(GabError, match=f"{name} differs.*--device cpu"):
        checkup.require_right_numbers("bf16")


def test_the_checked_batch_overflows_an_expert():
    config, weights, ids = numbers.sample()
    first_two = weights["model.embed_tokens.weight"][ids[:, :-1], : config.experts].argsort()[..., -2:]
    assert (first_two == 0).mean() > 1.25 / config.experts


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        ({"dev/nvidiactl": ""}, pip_command("uninstall", "mlx-cpu") + " && "),
        ({"sys/bus/pci/devices/0/vendor": "0x10de\n", "sys/bus/pci/devices/0/class": "0x030200\n"}, "no driver"),
        ({"sys/bus/pci/devices/0/vendor": "0x1002\n", "sys/bus/pci/devices/0/class": "0x030000\n"}, None),
    ],
)
def test_an_nvidia_card_that_mlx_cannot_use_is_pointed_out(tmp_path, monkeypatch, files, advice):
    monkeypatch.setattr(ops, "gpu_available", lambda: False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    found = checkup.gpu_advice(tmp_path)
    assert advice in found if advice else found is None
