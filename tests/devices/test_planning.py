"""Runs that are planned for Macs and NVIDIA cards which are not here."""

import mlx.core as mx
import pytest

from gabctl.train.recipe import built_in
from tests.train.conftest import sets

SIZES = 8, 16, 24  # GiB, as devices are sold


@pytest.fixture
def plan(gabctl, monkeypatch):
    def plan(maker, size, *line):
        # macOS leaves a GPU two thirds of the memory. On a card, the driver and the display take some.
        info = {"max_recommended_working_set_size": size * 2**30 * 2 // 3}
        if maker == "nvidia":
            info = {"free_memory": size * 2**30 - 800_000_000, "compute_capability_major": 8}
        monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
        monkeypatch.setattr(mx, "device_info", lambda: info)
        monkeypatch.setattr(mx, "set_cache_limit", lambda _: 0)
        monkeypatch.setattr(mx.cuda, "is_available", lambda: maker == "nvidia")
        result = gabctl(*line, "--dry-run", "--json")
        return result.json | {"fits": "GB of memory, and" not in result.stderr}

    return plan


# The smallest Mac and card that hold each recipe. All of Gab 1B's weights and moments take 16 GB, or 12 with Muon.
SMALLEST = dict.fromkeys(built_in(), (8, 8)) | {"gab1b-fast": (None, 24)}
SMALLEST |= dict.fromkeys(["gab1b", "gab1b-chat", "finetune"], (None, 24))


@pytest.mark.parametrize("recipe", SMALLEST)
def test_a_recipe_that_can_fit_does_so_with_default_settings(plan, recipe):
    command = "finetune" if recipe in ("auto", "finetune", "lora", "gab1b-chat") else "pretrain"
    fitting = ([size for size in SIZES if plan(maker, size, command, recipe)["fits"]] for maker in ("apple", "nvidia"))
    assert tuple(min(sizes, default=None) for sizes in fitting) == SMALLEST[recipe]


def test_a_micro_batch_is_halved_until_it_fits(plan):
    assert [plan("apple", size, "pretrain", "gab100m")["micro_tokens"] for size in SIZES] == [2048, 8192, 8192]


@pytest.mark.parametrize(
    ("change", "stored_on"),
    [
        ({"model_dropout": 0.1}, {"apple", "nvidia"}),
        ({"model_heads": 24}, {"apple"}),
        ({"train_precision": "f32"}, {"nvidia"}),
        ({"train_context_schedule": "[[0.0, 500], [0.5, 2048]]"}, {"nvidia"}),
    ],
)
@pytest.mark.parametrize("maker", ["apple", "nvidia"])
def test_attention_s_scores_are_charged_only_where_no_fused_kernel_takes_them(plan, maker, change, stored_on):
    usual, changed = (plan(maker, 80, "pretrain", "gab100m", *sets(**keys))["memory_bytes"] for keys in ({}, change))
    assert (changed - usual > 1e9) == (maker in stored_on)
