"""Gab's byte-level BPE: splitting, merging, encoding and training."""
