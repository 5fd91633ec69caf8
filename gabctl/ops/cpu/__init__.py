"""Each operation as Numba kernels, for a CPU. Modules mirror those of `definitions`."""
