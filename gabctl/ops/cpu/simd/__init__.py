"""The language that kernels are written in: Python on vectors and pointers, with inner loops in LLVM IR."""
