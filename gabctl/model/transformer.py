"""The transformer. Training, scoring and decoding share its one forward pass."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from gabctl import ops
from gabctl.errors import InputError
from gabctl.model.config import ModelConfig
from gabctl.model.tensors import EMBEDDING, OUTPUT

Weights = Mapping[str, ops.Weight]
Check = Callable[[], None]  # raises if a file that weights are read from has changed


class Batch(NamedTuple):
    """Rows of equal length. Every array is `[rows, length]`."""

    ids: mx.array  # int32
    targets: mx.array  # int32: the id that follows each one, or -1 where nothing is scored
    starts: mx.array | None = None  # int32: where each token's conversation starts, in rows that hold several
    real: mx.array | None = None  # bool: False for padding
    shared: mx.array | None = None  # int32: how many of the row's first tokens each token's conversation opens with
    most_scored: int = 0  # a bound on the scored tokens, if one is known. Each new value compiles again on a GPU
    holes: mx.array | None = None  # int32 `[rows, length, 2]`: the other replies to its prompt, which each token skips

    @property
    def rows(self) -> ops.Rows:
        return ops.Rows(self.ids.shape[0], self.starts, self.shared, self.holes)


class Losses(NamedTuple):
    cross_entropy: mx.array
    routing: ops.RoutingStats | None  # losses averaged over the blocks; load is [blocks, experts]


@dataclass
class Pass:
    """What one forward pass brings to every block, and what it collects from them."""

    sequences: ops.Sequences
    precision: ops.Precision
    routing: ops.Routing | None = None
    dropout: ops.Dropout | None = None
    stats: list[ops.RoutingStats] = field(default_factory=list)

    def dropout_at(self, site: int) -> ops.Dropout | None:
        return self.dropout and self.dropout.at(site)


class Norm:
    def __init__(self, config: ModelConfig, weights: Weights, name: str) -> None:
        self.gain, self.bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
        self.epsilon = config.norm_epsilon / config.residual_multiplier**2  # see `Transformer.__call__`

    def __call__(self, h: mx.array) -> mx.array:
        return ops.norm(h, self.gain, self.bias, self.epsilon)


class Attention:
    def __init__(self, config: ModelConfig, weights: Weights, layer: int) -> None:
        name = f"model.layers.{layer}.self_attn"
        q, k, v, o = (weights[f"{name}.{part}_proj.weight"] for part in "qkvo")
        biases = norms = None
        if config.qkv_bias:
            biases = weights[f"{name}.q_proj.bias"], weights[f"{name}.k_proj.bias"], weights[f"{name}.v_proj.bias"]
        if config.qk_norm:
            gains = weights[f"{name}.q_norm.weight"], weights[f"{name}.k_norm.weight"]
            norms = ops.HeadNorms(*gains, config.norm_epsilon)
        rope = ops.Rope(config.rope_theta, config.rope_interleaved, config.rope_scaling)
        self.weights = ops.AttentionWeights(
            q, k, v, o, config.head_dim, rope, config.attention_scale, biases, weights.get(f"{name}.o_proj.bias"), norms
        )
        self.layer = layer

    def __call__(self, x: mx.array, run: Pass, residual: mx.array) -> mx.array:
        dropout = run.dropout_at(2 * self.layer)
        return ops.attention(
            x,
            self.weights,
            run.sequences,
            layer=self.layer,
            precision=run.precision,
            residual=residual,
            dropout=dropout,
        )


def _expert_weights(weights: Weights, name: str) -> ops.FeedForwardWeights:
    up, down = weights[f"{name}.up_proj.weight"], weights[f"{name}.down_proj.weight"]
    return ops.FeedForwardWeights(up, down, weights.get(f"{name}.up_bias"), weights.get(f"{name}.gate_proj.weight"))


class FeedForward:
    def __init__(self, weights: Weights, layer: int) -> None:
        self.weights = _expert_weights(weights, f"model.layers.{layer}.mlp")
        self.layer = layer

    def __call__(self, x: mx.array, run: Pass, residual: mx.array) -> mx.array:
        dropout = run.dropout_at(2 * self.layer + 1)
        return ops.feed_forward(x, self.weights, precision=run.precision, residual=residual, dropout=dropout)


class Mixture:
    def __init__(self, config: ModelConfig, weights: Weights, layer: int) -> None:
        self.router = weights[f"model.layers.{layer}.mlp.router.weight"]
        self.experts = _expert_weights(weights, f"model.layers.{layer}.mlp.experts")
        self.choices, self.normalize = config.experts_per_token, config.normalize_top_k

    def __call__(self, x: mx.array, run: Pass, residual: mx.array) -> mx.array:
        h, stats = ops.mixture(
            x,
            self.router,
            self.experts,
            choices=self.choices,
            precision=run.precision,
            residual=residual,
            routing=run.routing,
            normalize=self.normalize,
        )
        if stats is not None:
            run.stats.append(stats)
        return h


class Block:
    def __init__(self, config: ModelConfig, weights: Weights, layer: int) -> None:
        self.attention_norm = Norm(config, weights, f"model.layers.{layer}.input_layernorm")
        self.attention = Attention(config, weights, layer)
        self.feed_forward_norm = Norm(config, weights, f"model.layers.{layer}.post_attention_layernorm")
        self.feed_forward = Mixture(config, weights, layer) if config.experts else FeedForward(weights, layer)

    def __call__(self, h: mx.array, run: Pass) -> mx.array:
        h = self.attention(self.attention_norm(h), run, residual=h)
        return self.feed_forward(self.feed_forward_norm(h), run, residual=h)


def _scaled(h: mx.array, factor: float) -> mx.array:
    return h if factor == 1 else ops.scale(h, factor)


class Transformer:
    """A config applied to weights, named as in `tensors`. It copies nothing, so it is cheap to build."""

    def __init__(
        self, config: ModelConfig, weights: Weights, precision: ops.Precision = "f32", check: Check = lambda: None
    ) -> None:
        self.config, self.precision, self._check = config, precision, check
        self.embedding = weights[EMBEDDING]
        self.blocks = [Block(config, weights, layer) for layer in range(config.layers)]
        self.final_norm = Norm(config, weights, "model.norm")
        self.output = weights.get(OUTPUT, self.embedding)

    @classmethod
    def from_stored(
        cls, config: ModelConfig, stored: Mapping[str, ops.Stored], check: Check = lambda: None
    ) -> Transformer:
        """A model for inference on the current device. It computes in float32 only if that is how it is stored."""
        precision: ops.Precision = "f32" if ops.dtype_of(stored[EMBEDDING]) == "f32" else "bf16"
        return cls(config, {name: ops.place(weight) for name, weight in stored.items()}, precision, check)

    def __call__(self, ids: mx.array, run: Pass) -> mx.array:
        """The state of each token of `ids` [tokens], ready for the output matrix.

        In place of multiplying every layer's output by `residual_multiplier`, the whole stream is divided by it. Only
        norms read the stream, and they give the same results once their epsilon is scaled to match.
        """
        config = self.config
        h = _scaled(ops.embed(self.embedding, ids), config.embedding_multiplier / config.residual_multiplier)
        for block in self.blocks:
            h = block(h, run)
        return _scaled(self.final_norm(h), 1 / config.logits_divisor)

    def training_states(
        self, batch: Batch, capacity_factor: float = 0.0, seed: mx.array | None = None
    ) -> tuple[mx.array, ops.RoutingStats | None]:
        """Each token's final state and how a mixture routed, with dropout if there is a uint32 `seed`."""
        routing = ops.Routing(capacity_factor, None if batch.real is None else batch.real.flatten())
        dropout = ops.Dropout(self.config.dropout, seed) if self.config.dropout and seed is not None else None
        run = Pass(batch.rows, self.precision, routing, dropout)
        h = self(batch.ids.flatten(), run)
        if not run.stats:
            return h, None
        balance, z, load = (mx.stack(list(per_block)) for per_block in zip(*run.stats, strict=True))
        return h, ops.RoutingStats(balance.mean(), z.mean(), load)

    def training_losses(self, batch: Batch, scale: mx.array, capacity_factor: float, seed: mx.array) -> Losses:
        """`scale` times the summed cross-entropy."""
        h, routing = self.training_states(batch, capacity_factor, seed)
        h, targets = ops.scored_only(h, batch.targets.flatten(), batch.most_scored)
        return Losses(ops.cross_entropy(h, self.output, targets, scale, self.precision), routing)

    def training_logprobs(self, batch: Batch, temperature: float = 1.0) -> tuple[mx.array, ops.RoutingStats | None]:
        """Each target's log-probability, `[rows, length]` with 0 where nothing is scored, and how a mixture routed.

        They are those of inference, with no dropout and no assignment dropped. The gradient follows any use of them.
        """
        h, routing = self.training_states(batch)
        logprobs = ops.logprobs(_scaled(h, 1 / temperature), self.output, batch.targets.flatten(), self.precision)
        return logprobs.reshape(batch.ids.shape), routing

    def token_losses(self, batch: Batch) -> mx.array:
        """Each target's loss, `[rows, length]`, with 0 where nothing is scored. No token is dropped.

        An objective may weight these in any way: the gradient follows.
        """
        logprobs = ops.logprobs(self.hidden(batch), self.output, batch.targets.flatten(), self.precision)
        return self._checked(0 - logprobs.reshape(batch.ids.shape))

    def logits(self, ids: Sequence[int]) -> mx.array:
        """The logits at every position of one sequence, without a cache."""
        h = self(mx.array(np.asarray(ids, np.int32)), Pass(ops.Rows(1), self.precision))
        return self.unembed(h)

    def hidden(self, batch: Batch) -> mx.array:
        """Each token's final state, `[tokens, dim]`, for callers that want the logits of a few tokens at a time."""
        return self._checked(self(batch.ids.flatten(), Pass(batch.rows, self.precision)))

    def unembed(self, h: mx.array) -> mx.array:
        """The logits of final states."""
        return self._checked(ops.linear(h, self.output, self.precision))

    def _checked(self, result: mx.array) -> mx.array:
        """Only the kernels read files in place, and they have finished by the time that they return."""
        self._check()
        return result

    def new_cache(self) -> ops.Cache:
        config = self.config
        return ops.Cache(config.layers, config.kv_heads, config.head_dim, config.context, self.precision)

    def extend(
        self, caches: Sequence[ops.Cache], ids: mx.array, counts: Sequence[int], *, every_place: bool = False
    ) -> mx.array:
        """Add `counts[i]` of the int32 `ids` [tokens] to each cached sequence in turn.

        Returns the logits that follow each sequence, or those that follow every token. On a GPU they are lazy, and
        `ids` may be too. The caller keeps the ids within the vocabulary.

        A pass is a decode step if it adds one token to each sequence, or up to `ops.DECODE_TOKENS` and asks for all of
        their logits. On a CPU, a token's logits are the same bits in any decode step.
        """
        if any(cache.length + count > cache.capacity for cache, count in zip(caches, counts, strict=True)):
            raise InputError(f"the text does not fit the model's context of {self.config.context:,} tokens.")
        sequences = ops.Continuations(tuple(caches), tuple(counts))
        if ids.size == len(caches) or (every_place and max(counts) <= ops.DECODE_TOKENS):
            logits = self._decode(ids, sequences)
        elif every_place:
            logits = self._continue(ids, sequences)
        else:
            h = self(ids, Pass(sequences, self.precision))
            last = mx.array(np.cumsum(counts, dtype=np.int32) - 1)
            logits = ops.linear(ops.embed(h, last), self.output, self.precision)
        for cache, count in zip(caches, counts, strict=True):
            cache.length += count
        return self._checked(logits)

    def _continue(self, ids: mx.array, sequences: ops.Continuations) -> mx.array:
        return ops.linear(self(ids, Pass(sequences, self.precision)), self.output, self.precision)

    @cached_property
    def _decode(self) -> Callable[[mx.array, ops.Continuations], mx.array]:
        model = weakref.proxy(self)  # no cycle, so weights are freed at once
        return ops.decoder(lambda ids, sequences: model._continue(ids, sequences))
