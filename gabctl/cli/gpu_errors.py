"""Metal and CUDA fail with a bare `RuntimeError`. This tells which failure it was, and what helps."""

import re

from gabctl.errors import GabError

_SMALLER_STEPS = "In training, lower train.micro_tokens; the run goes on from its last checkpoint."
# The first pattern that MLX's message matches gives the advice.
_ADVICE = {
    r"\[METAL\].*Impacting Interactivity": (
        "macOS stopped the GPU's work to keep the display responsive. Set AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1, or let the"
        f" display sleep. {_SMALLER_STEPS}"
    ),
    r"\[METAL\].*Insufficient Memory|\[metal::malloc\]|\bcu\w+\(.*failed: out of memory": (
        f"the GPU ran out of memory. Close other programs that use it, or pass --dtype q8. {_SMALLER_STEPS}"
    ),
    r"locations of CUDA headers": (
        "MLX compiles its kernels with CUDA's headers, and finds none. Install nvidia-cuda-runtime-cu12 beside it, or"
        " set CUDA_HOME."
    ),
    r"\[METAL|\[metal::|\bcu\w+\(.*\) failed|Failed to compile kernel|Cache thrashing": (
        "the GPU failed ({cause}). Run `gabctl doctor`, or use --device cpu."
    ),
}


def gpu_failure(error: Exception) -> GabError | None:
    for pattern, advice in _ADVICE.items():
        if isinstance(error, RuntimeError) and re.search(pattern, str(error)):
            return GabError(advice.format(cause=str(error).partition("\n")[0].rstrip(".")))
    return None
