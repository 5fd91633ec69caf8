"""The opening that a row's conversations share is computed once."""

from dataclasses import replace

import numpy as np
import pytest

from gabctl.data import open_shards
from gabctl.data.batches.feed import micro_batches
from gabctl.data.batches.packing import ChatBlocks, Profile
from tests.train.conftest import exchanges, sets, shard, write_records
from tests.train.test_step import DENSE, MIXTURE, snapshot, trainer

ROUTING = "capacity_factor", "balance_loss", "z_loss"
SYSTEMS = "thou art the servant of the king, and shall say what is good", "speak not of love, my lord, nor of death"


def conversations(systems, count):
    """They take the system messages in turn. None stands for no system message."""
    for number, exchange in enumerate(exchanges(0, count)):
        turns = zip(("system", "user", "assistant"), (systems[number % len(systems)], *exchange.values()), strict=True)
        yield {"messages": [{"role": role, "content": text} for role, text in turns if text]}


@pytest.fixture(scope="module")
def split(shelf):
    long = [*conversations(SYSTEMS[:1], 1)]
    long[0]["messages"][1]["content"] *= 12
    records = [*conversations([*SYSTEMS, *SYSTEMS, None], 30), *long]
    return open_shards(shard(shelf / "systems", records, "--chat", "--val-fraction", "0")).train


@pytest.mark.parametrize("config", [DENSE, MIXTURE], ids=["dense", "mixture"])
def test_the_loss_and_the_gradients_are_those_of_whole_conversations(backend, split, config):
    prefixes, results = Profile.of(split, share_prefixes=True).prefixes, []
    assert len(prefixes) == len(SYSTEMS)
    for shared in [], prefixes:
        blocks = ChatBlocks(split, 64, 0, 256, shared)
        batches = micro_batches(blocks.sample(64, 10**6), 256)
        model = trainer(replace(config, context=256), *(f"routing.{key}=0" for key in ROUTING))
        held_out, step = sorted(model.score(batches).amounts), model.step(batches, 1e-2)
        results.append((blocks.count, held_out, step.loss, snapshot(model.state["first"])))
    (rows, held_out, loss, moments), (fewer_rows, *ours) = results
    assert fewer_rows < 0.7 * rows
    assert ours[0] == pytest.approx(held_out, rel=1e-5) and ours[1] == pytest.approx(loss, rel=1e-6)
    for name, moment in moments.items():
        np.testing.assert_allclose(ours[2][name], moment, atol=1e-4 * np.abs(moment).max())


def test_a_prefix_that_is_longer_than_the_row_loses_nothing(split):
    blocks = ChatBlocks(split, 8, 0, 256, Profile.of(split, share_prefixes=True).prefixes)
    assert sum(np.count_nonzero(row.targets >= 0) for row in blocks.sample(8, 10**6)) == split.scored_tokens


def test_a_reply_that_every_conversation_opens_with_is_scored_in_each(tmp_path):
    opening = [{"role": "user", "content": SYSTEMS[0]}, {"role": "assistant", "content": SYSTEMS[1]}]
    records = [{"messages": opening + record["messages"]} for record in conversations([None], 20)]
    split = open_shards(shard(tmp_path / "data", records, "--chat", "--val-fraction", "0")).train
    (prefix,) = Profile.of(split, share_prefixes=True).prefixes
    rows = ChatBlocks(split, 256, 0, 256, [prefix]).sample(256, 10**6)
    assert sum(np.count_nonzero(row.targets >= 0) for row in rows) == split.scored_tokens


def test_a_system_message_costs_a_fine_tune_few_tokens(gabctl, base, tmp_path):
    data = write_records(tmp_path / "chats.jsonl", conversations(SYSTEMS[:1], 200))
    line = "finetune", "--from", base, "--data", data, *sets(model_context=512, train_epochs=1), "--json"
    shared, whole = gabctl(*line).json, gabctl(*line, *sets(train_share_prefixes="false"), "-o", "whole").json
    assert shared["tokens"] < 0.5 * whole["tokens"]
    assert gabctl("eval", "-m", "runs/finetune", "--json").json["loss"] == pytest.approx(shared["val_loss"], abs=0.02)
