"""Gab, which llama.cpp does not have, as two architectures that it does have.

Both need channels that Gab lacks, and have as many channels as their heads add up to, so the model gains empty heads.
Gab's matrices go in as they are, with rows and columns added, which keeps calibrated codes whole.

A dense model becomes `starcoder2`, whose GELU has a bias but whose norm is LayerNorm. Each added channel holds the
same multiple of the sum of Gab's, chosen so that the variance of all channels is proportional to Gab's mean square.
LayerNorm then divides by what RMSNorm does, and whatever reads it gets the mean back from the added channels.

A mixture becomes `phimoe`, whose RMSNorm has a bias. That puts a constant 1 on an added channel, which carries the
experts' biases and makes SwiGLU's up branch constant, leaving SiLU to stand in for GELU. `gpt-oss` has the biases but
clamps at 7 what a trained model takes to 60, and `grok` has GELU but no way to a bias.
"""

from math import lcm, sqrt
from typing import NamedTuple

import numpy as np

from gabctl import ops
from gabctl.formats.gguf.architecture import Architecture, Tiled, regrouped, shape_settings, token_rows
from gabctl.formats.gguf.blocks import BLOCK, Filler, Matrix
from gabctl.formats.model_file import StoredModel
from gabctl.model.tensors import EMBEDDING


class _Unit(NamedTuple):
    """A neuron's GELU is the sum over its units of `height × silu(slope × z + shift)`."""

    slope: float
    shift: float
    height: float


# Least squares, weighted to z ~ N(-0.7, 1.2²), where a trained model's neurons mostly are. Tried in GPT-2, two units
# cost a KL divergence of 0.0004, and one costs 0.01: worth half the size only beside the rounding of q4.
_TWO_UNITS = _Unit(1.4164, 0.0157, 2.00511 / 1.4164), _Unit(1.1777, 0.0308, -1.00334 / 1.1777)
_ONE_UNIT = (_Unit(1.78, 0, 1 / 1.78),)


def _padded(values: np.ndarray, size: int, fill: float = 0) -> np.ndarray:
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, size - values.shape[-1])], constant_values=fill)


class _Wider:
    """What the two have in common. The added channels of the residual stream are empty unless a subclass fills them."""

    name: str
    epsilon_key: str

    def __init__(self, stored: StoredModel) -> None:
        self.stored, self.config = stored, (config := stored.config)
        needed = max(config.dim + 1, config.heads * config.head_dim)
        self.width = needed + -needed % lcm(config.head_dim, BLOCK)
        self.added = self.width - config.dim
        self.hidden = config.hidden + -config.hidden % BLOCK
        self.made: dict[str, Tiled | np.ndarray] = {}

    def reading(self, gain: np.ndarray) -> Filler | None:
        """The added columns of a matrix that reads the output of a norm."""
        return None

    def writing(self, axis: int) -> Filler | None:
        """The added channels of a matrix that writes the residual stream along an axis."""
        return None

    def add_feed_forward(self, ours: str, theirs: str, gain: np.ndarray) -> None:
        raise NotImplementedError

    def part(self, name: str) -> ops.Part:
        weight = self.stored.weights[name]
        assert not isinstance(weight, tuple)
        return weight

    def add_norm(self, ours: str, theirs: str) -> np.ndarray:
        """Returns Gab's gain. The norm averages over more channels, which its gain and epsilon make up for."""
        gain = ops.to_float32(self.part(f"{ours}.weight"))
        self.made[f"{theirs}.weight"] = _padded(gain, self.width, 1) * sqrt(self.config.dim / self.width)
        self.made[f"{theirs}.bias"] = np.zeros(self.width)
        return gain

    def add_attention(self, ours: str, theirs: str, gain: np.ndarray) -> None:
        square = self.width, self.width
        for letter in "qkv":
            part = self.part(f"{ours}.{letter}_proj.weight")
            rows = slice(None) if letter == "v" else regrouped(part.shape[0], self.config.head_dim, interleave=False)
            self.made[f"{theirs}_{letter}.weight"] = Tiled([[Matrix(part, square, rows, 1, self.reading(gain))]])
        output = Matrix(self.part(f"{ours}.o_proj.weight"), square, added_rows=self.writing(0))
        self.made[f"{theirs}_output.weight"] = Tiled([[output]])
        self.made |= {f"{theirs}_{name}.bias": np.zeros(self.width) for name in ("q", "k", "v", "output")}

    def build(self) -> Architecture:
        config = self.config
        self.made["token_embd.weight"] = token_rows(self.stored, EMBEDDING, self.width, self.writing(1))
        for layer in range(config.layers):
            ours, theirs = f"model.layers.{layer}", f"blk.{layer}"
            gain = self.add_norm(f"{ours}.input_layernorm", f"{theirs}.attn_norm")
            self.add_attention(f"{ours}.self_attn", f"{theirs}.attn", gain)
            gain = self.add_norm(f"{ours}.post_attention_layernorm", f"{theirs}.ffn_norm")
            self.add_feed_forward(f"{ours}.mlp", f"{theirs}.ffn", gain)
        gain = self.add_norm("model.norm", "output_norm")
        self.made["output.weight"] = token_rows(self.stored, EMBEDDING, self.width, self.reading(gain))
        down = next(tensor for name, tensor in self.made.items() if ".ffn_down" in name)
        settings = {
            "embedding_length": self.width,
            "feed_forward_length": down.shape[-1],
            "attention.head_count": self.width // config.head_dim,
            "attention.head_count_kv": self.width // config.head_dim,
            self.epsilon_key: config.norm_epsilon * config.dim / self.width,
        }
        return Architecture(self.name, shape_settings(config) | settings, self.made)


class _Dense(_Wider):
    name, epsilon_key = "starcoder2", "attention.layer_norm_epsilon"

    def writing(self, axis: int) -> Filler:
        multiple = 1 / (sqrt(self.added * self.width) - self.added)
        return lambda values: values.sum(axis, keepdims=True) * multiple

    def reading(self, gain: np.ndarray) -> Filler:
        # The mean is `share` times an added channel, which has lost that mean too.
        share = sqrt(self.added / self.width)
        return lambda values: (values @ gain)[:, None] * (share / (1 - share) / self.added)

    def add_feed_forward(self, ours: str, theirs: str, gain: np.ndarray) -> None:
        up = Matrix(self.part(f"{ours}.up_proj.weight"), (self.hidden, self.width), added_columns=self.reading(gain))
        down = Matrix(self.part(f"{ours}.down_proj.weight"), (self.width, self.hidden), added_rows=self.writing(0))
        self.made |= {
            f"{theirs}_up.weight": Tiled([[up]]),
            f"{theirs}_up.bias": _padded(ops.to_float32(self.part(f"{ours}.up_bias")), self.hidden),
            f"{theirs}_down.weight": Tiled([[down]]),
            f"{theirs}_down.bias": np.zeros(self.width),
        }


class _Mixture(_Wider):
    name, epsilon_key = "phimoe", "attention.layer_norm_rms_epsilon"

    def __init__(self, stored: StoredModel, dtype: str) -> None:
        super().__init__(stored)
        assert stored.vocabulary is not None
        self.made["output.bias"] = np.zeros(stored.vocabulary.size)
        self.units = _ONE_UNIT if dtype == "q4" else _TWO_UNITS
        self.constant = np.eye(1, self.width, self.width - 1, np.float32)[0]
        # Zeros and ones, which the smallest type holds exactly. llama-quantize takes only floats, though.
        ones = Matrix(np.tile(self.constant, (self.hidden, 1)), (self.hidden, self.width))
        experts = self.config.experts
        self.up = Tiled([[ones]] * experts * len(self.units), experts, "Q4_0" if dtype[0] == "q" else "F16")

    def _gate(self, up: ops.Part, bias: np.ndarray, unit: _Unit) -> Matrix:
        def biases(values: np.ndarray) -> np.ndarray:
            return np.outer(unit.slope * bias + unit.shift, self.constant[-self.added :])

        return Matrix(up, (self.hidden, self.width), factor=unit.slope, added_columns=biases)

    def add_feed_forward(self, ours: str, theirs: str, gain: np.ndarray) -> None:
        weights, experts = self.stored.weights, self.config.experts
        ups, downs, biases = (
            [weights[f"{ours}.experts.{name}"][expert] for expert in range(experts)]
            for name in ("up_proj.weight", "down_proj.weight", "up_bias")
        )
        gate = [
            [self._gate(up, ops.to_float32(bias), unit)]
            for up, bias in zip(ups, biases, strict=True)
            for unit in self.units
        ]
        down = [[Matrix(part, (self.width, self.hidden), factor=unit.height) for unit in self.units] for part in downs]
        self.made |= {
            f"{theirs}_norm.bias": self.constant,
            f"{theirs}_gate_inp.weight": _padded(ops.to_float32(self.part(f"{ours}.router.weight")), self.width),
            f"{theirs}_gate_exps.weight": Tiled(gate, experts),
            f"{theirs}_up_exps.weight": self.up,
            f"{theirs}_down_exps.weight": Tiled(down, experts),
        }


def gab_architecture(stored: StoredModel, dtype: str) -> Architecture:
    return (_Mixture(stored, dtype) if stored.config.experts else _Dense(stored)).build()
