"""What the processor that Numba compiles for can do, and the block sizes that follow."""

from gabctl import jit

_TRIPLE, _, _FEATURE_LIST = jit.target()
_FEATURES = set(_FEATURE_LIST.split(","))

AVX512 = {"+avx512f", "+avx512bw", "+avx512vl"} <= _FEATURES
HAS_BF16 = AVX512 and "+avx512bf16" in _FEATURES
HAS_VBMI = AVX512 and "+avx512vbmi" in _FEATURES
LANES = 16 if AVX512 else 8 if "+avx2" in _FEATURES else 4

# A tile's ROWS × VECTORS accumulators nearly fill the register file: 32 vectors with AVX-512 or NEON, else 16.
ROWS = 6
VECTORS = 4 if AVX512 or _TRIPLE.startswith(("aarch64", "arm64")) else 2
COLUMNS = VECTORS * LANES
STRIP = 3 * LANES  # rows in a strip of a transposed operand: whole vectors, and whole tiles
LINE = 64  # bytes in a cache line
