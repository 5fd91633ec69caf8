"""Corpora in, shards out."""

from gabctl.data.corpus.documents import read_conversations, read_documents, read_pairs, read_records
from gabctl.data.corpus.records import Pair, Reading, parse_roles
from gabctl.data.describe import describe_shards, describe_vocabulary
from gabctl.data.shards.folder import Continuation, Document, Shards, Split, open_shards
from gabctl.data.shards.manifest import is_shard_folder
from gabctl.data.shards.prepare import inputs_key, prepare_shards
from gabctl.data.shards.seen import seen_questions
