"""Corpora in, shards out."""

from gabctl.data.corpus.documents import read_conversations, read_documents
from gabctl.data.corpus.records import Reading, parse_roles
from gabctl.data.describe import describe_shards, describe_vocabulary
from gabctl.data.shards.folder import Continuation, Document, Shards, Split, is_shard_folder, open_shards
