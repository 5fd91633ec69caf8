"""Text to ids and back: vocabularies, their training and the chat template."""

from gabctl.tokenizer.parsing import parse_vocabulary, read_vocabulary
from gabctl.tokenizer.vocabulary import END_OF_TEXT, BytePairs, Characters, Vocabulary
