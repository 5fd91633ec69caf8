"""A small English world in which every question has one right answer: short stories, and sums below 100.

A hash holds back a tenth of all stories and of all pairs of numbers. No training text draws on them, in any wording.
"""
# ruff: noqa: SIM905 - word lists read best as text

import zlib
from collections.abc import Iterator
from random import Random
from typing import NamedTuple

NAMES = "Mia Tom Ava Ben Zoe Sam Lily Max Nora Leo Ruby Jack Emma Omar Ivy Hugo".split()
PLACES = "park beach forest market river garden library farm castle lake school harbour".split()
COLOURS = "red blue green yellow pink purple white black".split()
THINGS = "kite ball hat key boat drum book cup ring lamp bell box".split()
ANIMALS = "cat dog fox frog duck goat horse rabbit turtle bear".split()
COUNTED = "apples shells coins stamps marbles stickers".split()
OPENINGS = "One day", "One morning", "On Sunday", "After lunch", "Last week"

_SKILLS = "Tell me a short story and ask about it, or give me two numbers below 100 to add."
_SMALL_TALK = {
    ("Hello!", "Hello", "hello", "Hi", "hi", "Hi!", "Hey", "hey", "Good morning!"): f"Hello! {_SKILLS}",
    ("Who are you?", "who are you?", "who are you", "What are you?", "What is your name?"): (
        "I am a tiny mixture of experts, and you trained me a moment ago."
    ),
    ("What can you do?", "what can you do?", "what can you do", "Help", "help"): _SKILLS,
    ("Thanks!", "Thank you!", "Thank you", "thanks", "thank you"): "You are welcome!",
    ("Bye!", "Bye", "bye", "Goodbye!"): "Goodbye!",
}
_OTHER_OPENINGS = "What is the", "Who was", "Why do", "How do I", "Tell me about", "Write a", "Can you", "Where is"
_OTHER_WORDS = (
    "capital of France meaning life weather today poem about spring sky quantum physics cook rice president moon "
    "python code joke history Rome music planet largest ocean explain gravity your favourite film translate this"
).split()
_SUM_WORDINGS = "What is {} + {}?", "What is {} plus {}?", "what is {} + {}", "Add {} and {}.", "{} + {}", "{}+{}"


class Exchange(NamedTuple):
    question: str
    trace: str
    answer: str


class Story(NamedTuple):
    text: str
    exchanges: list[Exchange]  # about the story, which their questions leave out


def _held_back(key: object) -> bool:
    return zlib.crc32(str(key).encode()) % 10 == 0


def _any_story(random: Random) -> Story:
    """Two people each go somewhere, and each finds something or meets an animal."""
    casts = (random.sample(words, 2) for words in (NAMES, PLACES, COLOURS, THINGS, ANIMALS))
    sentences, exchanges = [], []
    for name, place, colour, thing, animal in zip(*casts, strict=True):
        went = f"{name} went to the {place}."
        exchanges.append(Exchange(f"Where did {name} go?", went, f"To the {place}."))
        exchanges.append(Exchange(f"Who went to the {place}?", went, f"It was {name}."))
        if random.random() < 0.6:
            then = f"{name} found a {colour} {thing}."
            exchanges.append(Exchange(f"What did {name} find?", then, f"A {colour} {thing}."))
            exchanges.append(Exchange(f"Who found the {thing}?", then, f"It was {name}."))
            exchanges.append(Exchange(f"What colour was the {thing}?", then, f"It was {colour}."))
        else:
            then = f"{name} met a {animal}."
            exchanges.append(Exchange(f"What did {name} meet?", then, f"A {animal}."))
            exchanges.append(Exchange(f"Who met the {animal}?", then, f"It was {name}."))
        sentences += [went, then]
    if random.random() < 0.5:
        sentences[1], sentences[2] = sentences[2], sentences[1]
    return Story(" ".join([random.choice(OPENINGS), *sentences]), exchanges)


def _story(random: Random, held_back: bool) -> Story:
    while _held_back((story := _any_story(random)).text) != held_back:
        pass
    return story


def _story_question(random: Random, held_back: bool) -> Exchange:
    story = _story(random, held_back)
    question, sentence, answer = random.choice(story.exchanges)
    return Exchange(f"{story.text} {question}", f"I read that {sentence}", answer)


def _sum_question(random: Random, held_back: bool) -> Exchange:
    while _held_back(sorted(pair := (random.randrange(100), random.randrange(100)))) != held_back:
        pass
    a, b = pair
    ones = a % 10 + b % 10
    tens = a // 10 + b // 10 + ones // 10
    carry = " + 1" if ones > 9 else ""
    trace = f"Ones: {a % 10} + {b % 10} = {ones}. Tens: {a // 10} + {b // 10}{carry} = {tens}. So {a + b}."
    if random.random() < 0.7:
        return Exchange(random.choice(_SUM_WORDINGS).format(a, b), trace, f"That makes {a + b}.")
    name, things = random.choice(NAMES), random.choice(COUNTED)
    question = f"If {name} has {a} {things} and gets {b} more, how many is that?"
    return Exchange(question, trace, f"Now {name} has {a + b} {things}.")


def _small_talk(random: Random) -> Exchange:
    if random.random() < 0.5:
        questions, answer = random.choice(list(_SMALL_TALK.items()))
        return Exchange(random.choice(questions), "This is small talk.", answer)
    words = [random.choice(_OTHER_OPENINGS), *random.sample(_OTHER_WORDS, random.randint(1, 4))]
    question = " ".join(words) + random.choice(["?", ".", ""])
    return Exchange(question, "This is no story and no sum.", f"I have not learnt that. {_SKILLS}")


def documents(random: Random) -> Iterator[str]:
    """Text for pre-training: stories that go over their own facts, and worked sums."""
    while True:
        if random.random() < 0.4:
            story = _story(random, held_back=False)
            facts = random.sample(story.exchanges, 4)
            yield " ".join([story.text, *(f"{fact.question} {fact.trace} {fact.answer}" for fact in facts)])
        else:
            yield " ".join(_sum_question(random, held_back=False))


def conversations(random: Random) -> Iterator[list[Exchange]]:
    """Conversations for fine-tuning. Some have several turns, so that a chat may go on."""
    while True:
        turns = []
        for _ in range(random.choice([1, 1, 2, 3])):
            ask = _story_question if random.random() < 0.5 else _sum_question
            turns.append(_small_talk(random) if random.random() < 0.1 else ask(random, held_back=False))
        yield turns


def unseen_questions(random: Random) -> Iterator[Exchange]:
    """Stories and sums in turn, all of them held back from training."""
    while True:
        yield _story_question(random, held_back=True)
        yield _sum_question(random, held_back=True)
