"""The names of Gab's markers, the reserved tokens that frame documents, turns and traces."""

USER, ASSISTANT, END = "<|user|>", "<|assistant|>", "<|end|>"
THINK, END_THINK = "<think>", "</think>"
END_OF_TEXT = "<|endoftext|>"

# UTF-8 never uses these bytes. A rendered conversation has them for its markers, which no message can then imitate.
STAND_INS = {USER: b"\xf8", ASSISTANT: b"\xf9", END: b"\xfa", THINK: b"\xfb", END_THINK: b"\xfc"}
