"""Shard folders: token ids on disk, ready to train on."""
