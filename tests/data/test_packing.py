"""Rows for short conversations under a long context."""

from fractions import Fraction

import numpy as np
import pytest

from gabctl.data.batches.feed import Dataset, Feed
from gabctl.data.batches.packing import ChatBlocks, Profile
from tests.data.corpora import json_lines, shard

CONTEXT = 131_072


def conversations(gabctl, sizes):
    """Conversations of about so many tokens."""
    records = ({"question": str(number), "answer": " the" * size} for number, size in enumerate(sizes))
    return shard(gabctl, "-", "--chat", "--val-fraction", 0, stdin=json_lines(records)).train


def row_length(split, context):
    return Profile.of(split, share_prefixes=False).row_length(context, 32_768)


@pytest.mark.parametrize("size", [20, 64, 135, 700])
def test_rows_are_short_and_well_filled_whatever_the_context(gabctl, size):
    split = conversations(gabctl, [size] * 200)
    length = row_length(split, CONTEXT)
    assert length <= 4 * size + 512
    assert split.tokens > 0.85 * ChatBlocks(split, length, 0, CONTEXT).tokens
    assert row_length(split, 100) == 100


def test_a_few_long_conversations_get_rows_of_their_own_and_lose_nothing(gabctl):
    split = conversations(gabctl, [20] * 200 + [3000, 900])
    length = row_length(split, CONTEXT)
    blocks = ChatBlocks(split, length, 0, CONTEXT)
    assert (length <= 256, blocks.longest, blocks.examples, blocks.cut + blocks.skipped) == (True, 3072, 202, 0)
    feed = Feed([Dataset("", Fraction(1), blocks, blocks)], length, seed=0)
    batches, position = feed.take(0, blocks.count, length, micro_tokens=1024)
    assert position == blocks.tokens
    assert {batch.ids.shape for batch in batches if batch.ids.shape[1] > length} == {(1, 1024), (1, 3072)}
    assert sum(np.count_nonzero(np.array(batch.targets) >= 0) for batch in batches) == split.scored_tokens
    assert ChatBlocks(split, length, 0, context=2000).skipped == 1
