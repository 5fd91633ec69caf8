"""The few operations that the model is written on.

Each has a definition in plain MLX, which a GPU runs, and Numba kernels, which a CPU runs. Callers never know which.
Activations are float32 `[tokens, dim]` between operations, whatever precision is used inside them.
"""

from gabctl.ops.arguments import (
    AdamWStep,
    AttentionWeights,
    Cache,
    Continuations,
    Dropout,
    FeedForwardWeights,
    HeadNorms,
    Rope,
    RopeScaling,
    Routing,
    RoutingStats,
    Rows,
    Scalar,
    Sequences,
    Tree,
    expert_capacity,
)
from gabctl.ops.backend import Device, current_device, gpu_available, kernels_run, use_definitions, use_device
from gabctl.ops.casting import cast, cast_part
from gabctl.ops.definitions.arrays import own, to_host, zeros
from gabctl.ops.definitions.attention import DECODE_TOKENS, attention, copy_cache, decoder, fuses_attention
from gabctl.ops.definitions.cross_entropy import Teacher, cross_entropy, distillation, logprobs, scored_only
from gabctl.ops.definitions.feed_forward import feed_forward, mixture
from gabctl.ops.definitions.linear import embed, linear, matmul, place
from gabctl.ops.definitions.muon import MuonStep, muon
from gabctl.ops.definitions.norm import norm, scale
from gabctl.ops.definitions.sampling import Draw, sample
from gabctl.ops.definitions.training import accumulator, adamw, clipping, squared_norm
from gabctl.ops.weights import (
    BF16,
    BITS,
    CODE_BITS,
    GROUP,
    Adapted,
    Dtype,
    Part,
    Precision,
    Quantized,
    Stored,
    Weight,
    dtype_of,
    pack,
    shape_of,
    to_float32,
    view,
)
