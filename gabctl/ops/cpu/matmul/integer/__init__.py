"""Matrix products in integers, which a processor multiplies faster than floats.

Each GROUP of activations is rounded against its own scale, as the weights are. A group's dot product is then exact,
and the groups are added in order, so a row's result is the same bits whichever rows are multiplied with it.
"""
