"""Matrix products in integers, which a processor multiplies faster than floats.

A row of activations is rounded against a scale of its own. Its dot product with a GROUP of weights is then exact, and
the groups are added in order, so a row's result is the same bits whichever rows are multiplied with it.
`activations` and `unpacking` make the operands of the `tile`; `routines` wraps those, and `product` calls them.
"""
