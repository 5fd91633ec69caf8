"""The tokenizer's rules, word for word and slowly. The real tokenizer is held to these."""

from collections import Counter
from itertools import pairwise

USUAL = ["<|user|>", "<|assistant|>", "<|end|>", "<|endoftext|>", "<think>", "</think>", "<|pad|>"]
SPACES, DIGITS = " \t\n\v\f\r", "0123456789"


def is_letter(character):
    return ord(character) <= 0xFFFF and character.lower() != character.upper()


def is_other(character):
    return ord(character) <= 0xFFFF and not is_letter(character) and character not in SPACES + DIGITS


def split(text, reserved=()):
    reserved = sorted(reserved, key=len, reverse=True)

    def marker(at):
        return next((name for name in reserved if text.startswith(name, at)), None)

    def leads_word(at):
        return text[at] == " " and at + 1 < len(text) and is_letter(text[at + 1])

    def run(start, most, fits):
        end = start + 1
        while end < len(text) and end - start < most and fits(end):
            end += 1
        return end

    pieces, at = [], 0
    while at < len(text):
        if marker(at):
            end = at + len(marker(at))
        elif leads_word(at) or is_letter(text[at]):
            end = run(at, len(text), lambda i: is_letter(text[i]))
        elif text[at] in DIGITS:
            end = run(at, 3, lambda i: text[i] in DIGITS)
        elif text[at] in SPACES:
            end = run(at, 4, lambda i: text[i] in SPACES and not leads_word(i) and not marker(i))
        elif ord(text[at]) > 0xFFFF:
            end = at + 1
        else:
            end = run(at, 4, lambda i: is_other(text[i]) and not marker(i))
        pieces.append(text[at:end])
        at = end
    return pieces


def replace(ids, pair, merged):
    result, at = [], 0
    while at < len(ids):
        found = tuple(ids[at : at + 2]) == pair
        result.append(merged if found else ids[at])
        at += 2 if found else 1
    return result


def encode_piece(piece, merges):
    ids = list(piece.encode())
    for merged, pair in enumerate(merges, 256):
        if pair[0] in ids:
            ids = replace(ids, tuple(pair), merged)
    return ids


def encode(text, reserved, merges):
    pieces = split(text, reserved)
    encoded = {piece: encode_piece(piece, merges) for piece in set(pieces)}
    return [number for piece in pieces for number in encoded[piece]]


def train(documents, size, reserved=USUAL):
    merges = []
    for name in reserved:
        token, *rest = encode_piece(name, merges)
        for right in rest:
            merges.append((token, right))
            token = 255 + len(merges)
    counts = Counter(piece for document in documents for piece in split(document, reserved))
    words = [(encode_piece(piece, merges), count) for piece, count in counts.items()]
    while 256 + len(merges) < size:
        pairs = Counter()
        for ids, count in words:
            for pair in pairwise(ids):
                pairs[pair] += count
        best = min(pairs, key=lambda pair: (-pairs[pair], pair), default=None)
        if best is None or pairs[best] < 2:
            break
        words = [(replace(ids, best, 256 + len(merges)), count) for ids, count in words]
        merges.append(best)
    return merges
