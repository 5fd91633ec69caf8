"""Training batches from shard folders."""
