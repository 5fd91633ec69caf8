"""`--pairs`: how often a model finds the chosen reply likelier than the rejected one."""

import numpy as np

from gabctl.cli import output
from gabctl.data import Reading, read_pairs
from gabctl.data.batches.feed import deal
from gabctl.data.batches.pairs import JoinedPairs, PairBlocks, reply_logprobs
from gabctl.errors import InputError
from gabctl.formats import LoadedModel
from gabctl.infer.estimates import Ratio

_TOKENS = 1024  # in a forward pass


def preferred(file: str, reading: Reading, model: LoadedModel) -> Ratio:
    """It has a unit for each pair in the file, so that models with different contexts can be compared."""
    read, context = read_pairs([file], model.vocabulary, reading), model.config.context
    if not (pairs := JoinedPairs(read, context)):
        raise InputError(f"{file}: {pairs.shortfall} Use shorter prompts.")
    if pairs.shortfall:
        output.warn(pairs.shortfall)
    blocks, amounts, counts = PairBlocks.for_scoring(pairs, _TOKENS // 2), np.zeros(len(read)), np.zeros(len(read))
    with output.progress("Scoring", len(pairs), "pairs") as advance:
        for rows in deal(list(map(blocks.block, range(blocks.count))), _TOKENS):
            numbers, logprobs = reply_logprobs(model.transformer, rows)
            places = [pairs.places[number] for number in numbers]
            amounts[places], counts[places] = np.heaviside(logprobs[:, 0] - logprobs[:, 1], 0), 1
            advance(len(numbers))
    return Ratio(amounts, counts)
