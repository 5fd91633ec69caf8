"""A training run's folder. Nothing outside this package knows the name of a file in it."""
