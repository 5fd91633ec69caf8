"""Each operation as Numba kernels, for a CPU. The modules here mirror those of `definitions`; `norm` is a short one.

They stand on `matmul` (matrix products), `runtime` (threads, memory, gradients) and `simd` (vectors and pointers).
"""
