"""Running the float model a layer at a time, to measure the second moments of every matrix's inputs."""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from gabctl import ops
from gabctl.errors import InputError
from gabctl.formats import StoredModel, placed_weights, release
from gabctl.model import Transformer
from gabctl.model.tensors import EMBEDDING, OUTPUT
from gabctl.model.transformer import Block
from gabctl.progress import ShowProgress

NOT_FINITE = "the model gives values that are not finite, so its weights are damaged or diverged."
_CHUNK = 1024  # tokens at once
_LOUDEST = 16  # times the median token's energy. Attention sinks have thousands, and would drown all other tokens
_LEAST_TOKENS = 128  # for an expert. If fewer choose it, those that came nearest make up the number


class Moments(NamedTuple):
    """`Σ x xᵀ` over a matrix's inputs x: the Hessian of its squared error."""

    matrix: np.ndarray
    tokens: int

    def plus(self, other: Moments) -> Moments:
        return Moments(self.matrix + other.matrix, self.tokens + other.tokens)


class Layer(NamedTuple):
    """Both kinds of layer read a norm's output, and end in a matrix that adds to the residual stream."""

    norm: str
    name: str
    inputs: list[Moments]  # of the norm's output, for each expert
    inner: list[Moments]  # of what the last matrix reads. The output matrix has none


def _moments(x: np.ndarray, shares: np.ndarray | None = None) -> Moments:
    energy = np.einsum("ti,ti->t", x, x) + 1e-30
    factors = np.sqrt(np.minimum(1, _LOUDEST * np.median(energy) / energy))
    x = x * (factors if shares is None else factors * shares)[:, None]
    return Moments(x.T @ x, len(x))


def chunks(count: int, size: int = _CHUNK) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def _total(parts: Iterator[Moments]) -> Moments:
    total = next(parts)
    for part in parts:
        total = total.plus(part)
    return total


def activation(up: np.ndarray, gate: np.ndarray | None) -> np.ndarray:
    """SwiGLU, or GELU in its tanh form, which is near enough for statistics."""
    if gate is None:
        return 0.5 * up * (1 + np.tanh(0.7978846 * up * (1 + 0.044715 * up * up)))
    return 0.5 * up * gate * (1 + np.tanh(0.5 * gate))


class Walk:
    """The residual stream of some rows of ids, on its way through a model."""

    def __init__(self, stored: StoredModel, ids: np.ndarray, pool: Executor) -> None:
        self._stored, self._config, self._pool, self._length = stored, stored.config, pool, ids.shape[1]
        self._model = Transformer(stored.config, placed_weights(stored, None))
        embedded = ops.view(ops.embed(self._model.embedding, mx.array(ids.ravel())))
        self.states = embedded * np.float32(self._config.embedding_multiplier / self._config.residual_multiplier)

    def layers(self, title: str, progress: ShowProgress) -> Iterator[Layer]:
        with progress(title, 2 * self._config.layers + 1, "layers") as advance:
            for layer in self._layers():
                if not all(np.isfinite(moments.matrix.trace()) for moments in layer.inputs + layer.inner):
                    raise InputError(NOT_FINITE)
                yield layer
                advance(1)

    def _layers(self) -> Iterator[Layer]:
        for number, block in enumerate(self._model.blocks):
            name = f"model.layers.{number}"
            yield Layer(f"{name}.input_layernorm", f"{name}.self_attn", *self._attention(block, f"{name}.self_attn"))
            x = ops.view(block.feed_forward_norm(mx.array(self.states)))
            moments = self._feed_forward(x, f"{name}.mlp")
            yield Layer(
                f"{name}.post_attention_layernorm", f"{name}.mlp{'.experts' * bool(self._config.experts)}", *moments
            )
            for key, weight in self._stored.weights.items():
                if key.startswith(f"{name}."):
                    release(weight)
        x = ops.view(self._model.final_norm(mx.array(self.states)))
        yield Layer("model.norm", EMBEDDING if self._config.tied_embeddings else OUTPUT, [self._moments(x)], [])

    def _moments(self, x: np.ndarray) -> Moments:
        return _total(self._pool.map(lambda chunk: _moments(x[chunk]), chunks(len(x))))

    def _weight(self, name: str, expert: int | None = None) -> np.ndarray | None:
        weight = self._stored.weights.get(name)
        return None if weight is None else ops.to_float32(weight if expert is None else weight[expert])

    def _attention(self, block: Block, name: str) -> tuple[list[Moments], list[Moments]]:
        """With an identity in place of its output matrix, attention gives what that matrix would read."""
        x = ops.view(block.attention_norm(mx.array(self.states)))
        output, bias = self._weight(f"{name}.o_proj.weight"), self._weight(f"{name}.o_proj.bias")
        assert output is not None
        dim, inner = output.shape
        mixed = np.empty((len(x), inner), np.float32)
        for part in chunks(inner, dim):
            identity = ops.place(np.eye(dim, inner, part.start, np.float32))
            weights = replace(block.attention.weights, output=identity, output_bias=None)
            for chunk in chunks(len(x), max(_CHUNK // self._length, 1) * self._length):
                rows, zeros = ops.Rows(len(x[chunk]) // self._length), mx.array(np.zeros_like(x[chunk]))
                y = ops.attention(mx.array(x[chunk]), weights, rows, layer=0, precision="f32", residual=zeros)
                mixed[chunk, part] = ops.view(y)[:, : inner - part.start]
        for chunk, y in zip(chunks(len(x)), self._pool.map(lambda c: mixed[c] @ output.T, chunks(len(x))), strict=True):
            self.states[chunk] += y if bias is None else y + bias
        return [self._moments(x)], [self._moments(mixed)]

    def _routes(self, x: np.ndarray, router: np.ndarray) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each expert: its tokens, how much each matters to it, and its share of each one's output."""
        logits = x @ router.T
        shares = np.exp(logits - logits.max(axis=1, keepdims=True))
        chosen = np.zeros(shares.shape, bool)
        np.put_along_axis(chosen, np.argsort(-logits, kind="stable")[:, : self._config.experts_per_token], True, axis=1)
        shares /= (shares * chosen if self._config.normalize_top_k else shares).sum(axis=1, keepdims=True)
        routes = []
        for share, real in zip(shares.T, chosen.T, strict=True):
            tokens = np.sort(np.argsort(-share - real, kind="stable")[: max(real.sum(), _LEAST_TOKENS)])
            routes.append((tokens, np.maximum(share[tokens], 1e-3), real[tokens] * share[tokens]))
        return routes

    def _feed_forward(self, x: np.ndarray, name: str) -> tuple[list[Moments], list[Moments]]:
        router, everyone = self._weight(f"{name}.router.weight"), np.ones(len(x), np.float32)
        routes = [(np.arange(len(x)), everyone, everyone)] if router is None else self._routes(x, router)

        def run(job: tuple[int, slice]) -> tuple[np.ndarray, np.ndarray, Moments, Moments]:
            expert, chunk = job
            up, gate, bias, down = (
                self._weight(f"{name}.{part}") if router is None else self._weight(f"{name}.experts.{part}", expert)
                for part in ("up_proj.weight", "gate_proj.weight", "up_bias", "down_proj.weight")
            )
            assert up is not None and down is not None
            tokens, importance, shares = routes[expert]
            tokens, importance, shares = tokens[chunk], importance[chunk], shares[chunk]
            own = x[tokens]
            inner = activation(own @ up.T + (0 if bias is None else bias), None if gate is None else own @ gate.T)
            return tokens, inner @ down.T * shares[:, None], _moments(own, importance), _moments(inner, importance)

        jobs = [(expert, chunk) for expert, route in enumerate(routes) for chunk in chunks(len(route[0]), 2 * _CHUNK)]
        inputs, inner = dict[int, Moments](), dict[int, Moments]()
        for (expert, _), (tokens, y, *found) in zip(jobs, self._pool.map(run, jobs, buffersize=8), strict=True):
            self.states[tokens] += y
            for totals, moments in zip((inputs, inner), found, strict=True):
                totals[expert] = totals[expert].plus(moments) if expert in totals else moments
        return list(inputs.values()), list(inner.values())
