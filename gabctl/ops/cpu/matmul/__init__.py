"""Matrix products with weights in any stored form. Operations come in through `projection`, which chooses a kernel.

`gemm` multiplies many rows: `packing` lays a block of weights out for the register `tile`, and `block` sweeps it.
`gemv` multiplies a few rows. `integer` does both with rounded activations. In `a @ b`, b is the weight, as
`[depth, columns]`: a layer's `[out, in]` matrix is therefore `transposed`, except on the way back.
"""
