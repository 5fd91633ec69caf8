"""Corpora in, shards out."""

from gabctl.data.describe import describe_shards, describe_vocabulary
from gabctl.data.documents import read_conversations, read_documents
from gabctl.data.records import Reading, parse_roles
from gabctl.data.shards import Document, Shards, Split, is_shard_folder, open_shards
