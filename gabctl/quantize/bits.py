"""Choosing each matrix's bits."""

from collections.abc import Mapping
from itertools import pairwise

from gabctl.formats.safetensors.model import layouts
from gabctl.model import ModelConfig, Tensor, tensors

# More bits are not worth their bytes once the expected KL divergence is below this share of that at 4 bits, or below
# this many nats a token.
_ENOUGH_SHARE, _ENOUGH_NATS = 0.27, 0.025


def size_limit(config: ModelConfig) -> int:
    """Just under the bytes of the matrices in llama.cpp's Q4_K_M, which is what people expect of 4 bits.

    That takes 6.5625 bits a weight for the output matrix and nearly half of the `v` and `down` matrices, and 4.5 for
    the rest. Where rows are not whole blocks of 256, it takes 8.5 and 5.5.
    """
    bits = 0.0
    for name, tensor in tensors(config).items():
        if tensor.is_matrix:
            narrow, wide = (5.5, 8.5) if tensor.shape[-1] % 256 else (4.5, 6.5625)
            share = 0.4 * (".v_proj." in name or ".down_proj." in name) + _is_output(config, tensor)
            bits += tensor.size * (narrow + share * (wide - narrow))
    return int(bits / 8)


def _is_output(config: ModelConfig, tensor: Tensor) -> bool:
    return tensor.role == ("embedding" if config.tied_embeddings else "output")


def _share_read(config: ModelConfig, tensor: Tensor) -> float:
    """How much of a matrix is read for one token."""
    if tensor.stacked:
        return config.experts_per_token / config.experts
    return float(tensor.role != "embedding" or config.tied_embeddings)


def _noise(bits: int) -> float:
    """The variance of rounding, as a share of that at 4 bits."""
    return (15 / (2**bits - 1)) ** 2


def choose_bits(config: ModelConfig, costs: Mapping[str, float], widths: tuple[int, ...]) -> dict[str, int]:
    """Widen the matrix that gains most for its price, until the model is good enough or at its size limit.

    `costs` are in nats at 4 bits. The price is the growth of the file plus that of what is read for each token, which
    sets the speed of decoding.
    """
    table, wider = tensors(config), dict(pairwise(widths))
    chosen = dict.fromkeys(costs, widths[0])

    def size(name: str, bits: int) -> int:
        return sum(layout.nbytes for layout in layouts(name, table[name].shape, f"q{bits}").values())

    stored = sum(size(name, bits) for name, bits in chosen.items())
    read = sum(size(name, bits) * _share_read(config, table[name]) for name, bits in chosen.items())
    steps = []
    for name, cost in costs.items():
        for bits, more in wider.items():
            gain, growth = cost * (_noise(bits) - _noise(more)), size(name, more) - size(name, bits)
            price = growth * (1 / stored + _share_read(config, table[name]) / read)
            steps.append((gain / price, name, bits, gain, growth))

    room, expected = size_limit(config) - stored, sum(costs.values()) * _noise(widths[0])
    enough = max(_ENOUGH_SHARE * sum(costs.values()), _ENOUGH_NATS)
    for _, name, bits, gain, growth in sorted(steps, reverse=True):
        if expected > enough and chosen[name] == bits and growth <= room:
            chosen[name], room, expected = wider[bits], room - growth, expected - gain
    return chosen
