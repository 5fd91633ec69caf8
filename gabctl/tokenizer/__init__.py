"""Text to ids and back: vocabularies, their training, and chat templates."""

from gabctl.tokenizer.characters import Characters
from gabctl.tokenizer.gab.vocabulary import BytePairs
from gabctl.tokenizer.markers import END_OF_TEXT
from gabctl.tokenizer.messages import FIXED_DATE, ROLES, Chat, Message, ToolCall, read_trace
from gabctl.tokenizer.parsing import parse_vocabulary, read_vocabulary
from gabctl.tokenizer.pretrained.folder import TOKENIZER_FILES, read_tokenizer_folder
from gabctl.tokenizer.template import ChatTemplate, chat_row
from gabctl.tokenizer.vocabulary import Vocabulary, describe_lacking
