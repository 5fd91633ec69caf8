"""Corpora in, shards out."""

from gabctl.data.shards import Document, Shards, Split, is_shard_folder, open_shards
