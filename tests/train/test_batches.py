import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gabctl.data import open_shards
from gabctl.data.batches.feed import Dataset, Feed, TextBlocks, shuffled
from gabctl.data.batches.packing import ChatBlocks
from tests.train.conftest import shard


class Counting:
    """A split whose ids are their own positions, so that a batch shows where it came from."""

    def __init__(self, tokens, first=0):
        self.tokens, self.first = tokens, first

    def read(self, start, count):
        return ((self.first + np.arange(start, min(start + count, self.tokens))) % 2**31).astype(np.int32)


def feed(splits, shares, length, seed=0):
    datasets = [
        Dataset("", Fraction(share, sum(shares)), TextBlocks(split, length), TextBlocks(split, length))
        for split, share in zip(splits, shares, strict=True)
    ]
    return Feed(datasets, length, seed)


def taken(source, position, rows, context):
    (batch,), position = source.take(position, rows, context, rows * context)
    return np.array(batch.ids), np.array(batch.targets), position


@given(st.integers(1, 300), st.integers(0, 2**64))
def test_a_shuffle_holds_every_item_once(count, key):
    assert sorted(shuffled(index, count, key) for index in range(count)) == list(range(count))


@given(st.integers(2, 400), st.integers(1, 40), st.integers(0, 9))
def test_one_pass_scores_every_token_against_the_one_before(tokens, length, seed):
    source = feed([Counting(tokens)], [1], length, seed)
    ids, targets, _ = taken(source, 0, source.datasets[0].train.count, length)
    assert (targets == ids + 1).all()
    assert set(targets.flat) == set(range(1, tokens))


def test_no_token_comes_twice_in_a_pass_while_the_context_grows():
    source, position, seen = feed([Counting(4097)], [1], 32), 0, []
    for context in [8] * 8 + [16] * 4 + [32] * 4:
        ids, targets, position = taken(source, position, 256 // context, context)
        assert (np.diff(ids) % 4096 == 1).all()
        seen += targets.flatten().tolist()
    assert sorted(seen) == list(range(1, 4097))


def test_each_pass_and_each_seed_has_its_own_order():
    orders = [
        taken(feed([Counting(1601)], [1], 16, seed), at, 100, 16)[0][:, 0] for seed, at in [(0, 0), (0, 1600), (1, 0)]
    ]
    assert len({tuple(order) for order in orders}) == 3
    assert all(abs(np.corrcoef(order, np.arange(100))[0, 1]) < 0.35 for order in orders)


@given(st.lists(st.integers(1, 20), min_size=2, max_size=4), st.integers(0, 10**9))
def test_a_mix_keeps_its_shares_in_any_stretch(shares, block):
    source = feed([Counting(500, first=1000 * n) for n in range(len(shares))], shares, 4)
    counts = np.bincount(taken(source, block * 4, 200, 4)[0][:, 0] // 1000, minlength=len(shares))
    assert counts == pytest.approx(200 * np.array(shares) / sum(shares), abs=len(shares))


def test_31_billion_tokens_take_no_more_memory_than_a_million():
    peaks = []
    for tokens in 10**6, 31 * 10**9:
        tracemalloc.start()
        feed([Counting(tokens)], [1], 2048).take(tokens // 2, 64, 512, 2048)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


@given(st.integers(0, 200), st.integers(1, 40))
def test_held_out_windows_score_every_token_after_the_first_once(tokens, context):
    rows = TextBlocks(Counting(tokens), 64).sample(context, 10**6)
    assert [target for row in rows for target in row.targets if target >= 0] == list(range(1, tokens))


def unpacked(blocks):
    """Each packed conversation's ids and targets."""
    for row in map(blocks.block, range(blocks.count)):
        assert (row.targets >= 0).any() and (row.targets[~row.real] < 0).all()
        for start in np.unique(row.starts[row.real]):
            own = row.starts == start
            assert own.argmax() == start
            yield row.ids[own].tolist(), row.targets[own].tolist()


def test_packing_holds_every_conversation_once_and_scores_only_replies(chats):
    split = open_shards(chats).train
    expected = [(ids[:-1].tolist(), np.where(scored, ids, -1)[1:].tolist()) for ids, scored in split]
    blocks = ChatBlocks(split, 256, seed=0)
    assert sorted(unpacked(blocks)) == sorted(expected)
    assert split.tokens - len(split) > 0.9 * blocks.tokens


def test_a_long_conversation_is_cut_at_a_turn_or_skipped(tmp_path):
    def chat(*turns):
        return {"messages": [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]}

    long = "the king " * 30
    records = [chat("a", "b", "c", long), chat(long, "d"), chat("e", long), chat("f", "g")]
    shards = open_shards(shard(tmp_path / "data", records, "--chat", "--val-fraction", "0"))
    end = shards.vocabulary.marker("<|end|>")
    blocks = ChatBlocks(shards.train, 5, seed=0)
    assert (blocks.cut, blocks.skipped) == (1, 2)
    replies = [[target for target in targets if target >= 0] for _, targets in unpacked(blocks)]
    assert sorted(replies) == [[ord("b"), end], [ord("g"), end]]
    assert ChatBlocks(shards.train, 4, seed=0).count == 0
