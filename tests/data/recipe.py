"""The smallest run that reads shards."""

RECIPE = """
model = {dim = 32, layers = 1, heads = 2, hidden = 32, experts = 0, context = 32}
train = {steps = 6, tokens_per_step = 256, micro_tokens = 64}
"""
