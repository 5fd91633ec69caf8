"""What the operations take and give, besides activations and single weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from gabctl.ops.weights import Precision, Weight

type Tree = dict[str, mx.array]
type Scalar = float | mx.array  # an array where a GPU may still be working it out


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's way to a longer context: slow pairs rotate `factor` times slower, and fast ones as before."""

    factor: float
    low_frequency_factor: float
    high_frequency_factor: float
    original_context: int


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding: each pair of a head's channels rotates with the token's position."""

    theta: float
    interleaved: bool = True  # a pair is two neighbouring channels; otherwise one from each half of the head
    scaling: RopeScaling | None = None

    def periods(self, head_dim: int) -> np.ndarray:
        """For each pair, the positions over which it rotates by one radian."""
        periods = self.theta ** (np.arange(0, head_dim, 2) / head_dim)
        if scaling := self.scaling:
            turns = scaling.original_context / (2 * np.pi * periods)
            kept = np.interp(turns, [scaling.low_frequency_factor, scaling.high_frequency_factor], [0, 1])
            return periods / (kept + (1 - kept) / scaling.factor)
        return periods


@dataclass(frozen=True)
class HeadNorms:
    """An RMSNorm on each head's queries and keys, before RoPE. All heads share the two gains."""

    query: Weight
    key: Weight
    epsilon: float


@dataclass(frozen=True)
class AttentionWeights:
    """Keys and values may have fewer heads than the queries. Neighbouring query heads then share one."""

    query: Weight
    key: Weight
    value: Weight
    output: Weight
    head_dim: int
    rope: Rope
    scale: float | None = None  # multiplies the scores; None is 1/√head_dim
    qkv_biases: tuple[Weight, Weight, Weight] | None = None
    output_bias: Weight | None = None
    norms: HeadNorms | None = None


@dataclass(frozen=True)
class FeedForwardWeights:
    """`down(gelu(up x + bias))`, or `down(silu(gate x) × up x)` with a gate. A mixture's are stacked by expert."""

    up: Weight
    down: Weight
    bias: Weight | None = None
    gate: Weight | None = None


@dataclass(frozen=True)
class Rows:
    """The tokens are `count` independent rows of equal length."""

    count: int
    starts: mx.array | None = None  # int32 [count, length]: the first position in its row that each token may attend to
    # int32 [count, length], with `starts`: how many of its row's first tokens each token's conversation also opens
    # with. They are not repeated: it attends to them where they are, and its positions count on from them.
    shared: mx.array | None = None
    # int32 [count, length, 2], with `starts`: the positions from and below which each token's conversation holds other
    # replies to its prompt. It neither attends to them nor counts them, so the prompt is computed once for all.
    holes: mx.array | None = None

    @cached_property
    def positions(self) -> mx.array:
        """With `starts`: each token's position in its conversation, `[tokens]`."""
        assert self.starts is not None
        positions = mx.arange(self.starts.shape[1]) - self.starts + (0 if self.shared is None else self.shared)
        if self.holes is not None:
            positions = positions - (self.holes[..., 1] - self.holes[..., 0])
        return mx.stop_gradient(positions.flatten())

    @cached_property
    def visible(self) -> mx.array:
        """With `starts`: what each token attends to, as bool `[count, 1, length, length]`."""
        assert self.starts is not None
        keys = mx.arange(self.starts.shape[1])
        visible = (keys <= keys[:, None]) & (keys >= self.starts[:, None, :, None])
        if self.holes is not None:
            visible = visible & ((keys < self.holes[:, None, :, :1]) | (keys >= self.holes[:, None, :, 1:]))
        return visible if self.shared is None else visible | (keys < self.shared[:, None, :, None])


@dataclass(eq=False)
class Cache:
    """The keys and values of one sequence's first `length` tokens. Lower `length` to cut the sequence back."""

    layers: int
    kv_heads: int
    head_dim: int
    capacity: int
    precision: Precision
    length: int = 0
    memory: Any = field(default=None, repr=False)  # made and laid out by whichever back end runs attention


@dataclass(frozen=True)
class Continuations:
    """The tokens continue cached sequences: the first `counts[0]` follow `caches[0]`, and so on."""

    caches: tuple[Cache, ...]
    counts: tuple[int, ...]


type Sequences = Rows | Continuations


@dataclass(frozen=True)
class Dropout:
    """Whether an element survives is a hash of the seed and its index, so every device drops the same ones."""

    rate: float
    seed: mx.array  # a uint32 scalar

    def at(self, site: int) -> Dropout:
        """The independent dropout of one site in the model."""
        return Dropout(self.rate, self.seed * 0x01000193 + (site + 1) * 0x632BE5AB % 2**31)

    @property
    def threshold(self) -> int:
        """An element is dropped if the top 24 bits of its hash are below this."""
        return round(self.rate * 2**24)


@dataclass(frozen=True)
class Routing:
    """How a mixture routes while it is trained or observed."""

    capacity_factor: float  # 0 drops nothing
    real: mx.array | None = None  # bool [tokens]: False for padding, which reaches no expert
    # Each mixture calls it with its chosen experts, their shares and the L2 norms of their outputs. All three are
    # [tokens, choices], with the likeliest expert first. It is for passes without gradients, padding or drops.
    observe: Callable[[np.ndarray, np.ndarray, np.ndarray], None] | None = None


def expert_capacity[Count: (int, mx.array)](capacity_factor: float, assignments: Count, experts: int) -> Count:
    """The most assignments that one expert takes. Whole numbers throughout, so that every device rounds alike."""
    share = Fraction(capacity_factor).limit_denominator(10_000) / experts
    return (assignments * share.numerator + (share.denominator - 1)) // share.denominator


class RoutingStats(NamedTuple):
    balance: mx.array
    z: mx.array
    load: mx.array  # [experts]: each one's share of the assignments, before drops


@dataclass(frozen=True)
class AdamWStep:
    """One update, with bias correction and decoupled weight decay."""

    number: int  # counted from 1
    lr: float
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    weight_decay: float = 0.01
    gradient_scale: Scalar = 1.0  # from `clipping`. An array that holds NaN leaves weights and moments as they are

    def coefficients(self) -> list[Any]:
        """The gradient's scale, both betas, the weight's decay factor, the step size and epsilon.

        Bias correction is folded into the last two.
        """
        first, second = self.betas
        root = (1 - second**self.number) ** 0.5
        size = self.lr * root / (1 - first**self.number)
        return [self.gradient_scale, first, second, 1 - self.lr * self.weight_decay, size, self.epsilon * root]
