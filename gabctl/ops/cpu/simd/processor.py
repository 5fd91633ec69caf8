"""What the processor that Numba compiles for can do."""

from gabctl import jit

_TRIPLE, _, _FEATURE_LIST = jit.target()
_FEATURES = set(_FEATURE_LIST.split(","))

AVX512 = {"+avx512f", "+avx512bw", "+avx512vl"} <= _FEATURES
AVX2 = AVX512 or "+avx2" in _FEATURES
HAS_BF16 = AVX512 and "+avx512bf16" in _FEATURES
HAS_VNNI = ("+avx512vnni" if AVX512 else "+avxvnni") in _FEATURES
HAS_SDOT = "+dotprod" in _FEATURES
LANES = 16 if AVX512 else 8 if AVX2 else 4  # float32 values in a vector
REGISTERS = 32 if AVX512 or _TRIPLE.startswith(("aarch64", "arm64")) else 16  # that hold vectors
LINE = 64  # bytes in a cache line
