"""GRPO's loss and gradients beside TRL's, on the same replies."""

from functools import cache

import numpy as np
import pytest

from gabctl.formats import read_model
from gabctl.train.grpo.rewards import advantages
from gabctl.train.grpo.rows import Group, micro_batches
from gabctl.train.objectives.policy_gradient import PolicyGradient
from gabctl.train.parameters import trainable
from gabctl.train.recipe import load_recipe
from gabctl.train.step import Trainer
from tests.infer.models import open_model

trl = pytest.importorskip("trl", reason="needs the parity extra: pip install '.[parity]'")

from datasets import Dataset  # noqa: E402
from transformers import AutoModelForCausalLM  # noqa: E402

TEMPERATURE = 0.7
PROMPTS = [5, 6, 7, 8, 9], [5, 6, 10], [5, 6, 7, 11], [5, 6, 12, 13]
# Replies that open alike, equal ones, one of a single token, and one that is exactly average.
REPLIES = [
    [[20, 21, 22, 2], [20, 21, 23, 24, 2], [20, 21, 22, 2], [20, 25, 26, 27, 28, 29]],
    [[2], [30, 31, 2], [32, 2], [33, 34, 35, 2]],
    [[40, 2], [41, 2], [42, 43, 2], [44, 2]],
    [[50, 51, 2], [52, 2], [53, 54, 55, 2], [56, 2]],
]
REWARDS = [1, 0, 1, 0], [-2, 0.5, 3, 0.25], [1, 1, 1, 1], [0, 1, 2, 1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return open_model(tmp_path_factory.mktemp("llama"), "dated")


@cache
def in_trl(folder):
    drawn = {
        "prompt_ids": [prompt for prompt in PROMPTS for _ in range(4)],
        "completion_ids": [reply for group in REPLIES for reply in group],
        "logprobs": None,
    }
    rows = [{"prompt": "unused"}] * 16
    sizes = {"per_device_train_batch_size": 16, "num_generations": 4, "max_completion_length": 6}
    trainer = trl.GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(folder),
        lambda **_: [float(reward) for group in REWARDS for reward in group],
        trl.GRPOConfig(
            str(folder / "trl"), loss_type="dr_grpo", temperature=TEMPERATURE, use_cpu=True, bf16=False, **sizes
        ),
        Dataset.from_list(rows),
        rollout_func=lambda *_: drawn,
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer.compute_loss(trainer.model, trainer._generate_and_score_completions(rows))
    loss.backward()
    return loss.item(), {name: weight.grad.numpy() for name, weight in trainer.model.named_parameters()}


@pytest.mark.parametrize("longest_row", [100, 12])
def test_loss_and_gradients_are_trls(folder, longest_row, backend, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    loss, gradients = in_trl(folder)
    model = read_model(folder)
    recipe = load_recipe("auto", ["train.precision=f32", "optimizer.clip=0", "optimizer.betas=[0, 0]"])
    weights = {name: trainable(weight) for name, weight in model.weights.items()}
    trainer = Trainer(model.config, weights, recipe, objective=PolicyGradient(TEMPERATURE))
    batches = micro_batches(list(map(Group, PROMPTS, REPLIES, map(advantages, REWARDS), strict=True)), longest_row)
    result = trainer.step(batches, 0.0, total=16 * 6)
    assert result.loss == pytest.approx(loss, abs=1e-6) and abs(loss) > 1e-3
    assert gradients.keys() == weights.keys()
    for name, expected in gradients.items():  # without decay, AdamW's first moment is the gradient
        np.testing.assert_allclose(trainer.state["first"][name], expected, atol=1e-4 * np.abs(expected).max())
