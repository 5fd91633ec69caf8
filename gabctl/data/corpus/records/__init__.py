"""From a JSON record or a table's row to a document or a conversation."""

from gabctl.data.corpus.records.conversations import as_object, read_conversation, read_written
from gabctl.data.corpus.records.layout import Layout, find_layout
from gabctl.data.corpus.records.messages import is_message
from gabctl.data.corpus.records.pairs import Pair, read_alike, read_pair
from gabctl.data.corpus.records.reading import HELD_OUT_NAMES, Reading, parse_roles
from gabctl.data.corpus.records.values import BadRecord, LeftOut, Number, with_floats
