"""A small English world in which every question has one right answer: short stories, and small sums.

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
FOODS = "pear cake plum carrot pie banana sandwich peach".split()
COUNTED = "apples shells coins stamps marbles stickers".split()
OPENINGS = "One day", "One morning", "On Sunday", "After lunch", "Last week"

_MOST_TURNS = 5  # so that every conversation fits the context
# How often an answer comes without its trace, so that thinking can be switched off. Sums need theirs the most.
_UNTHOUGHT = {"story": 0.2, "sum": 0.06, "small talk": 0.3}
_SKILLS = "Tell me a short story and ask about it, or give me two numbers below 50 to add."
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
_SUM_WORDINGS = (
    *("What is {} + {}?", "What is {} plus {}?", "what is {} + {}", "Add {} and {}.", "{} + {}", "{}+{}"),
    "If {name} has {} {things} and gets {} more, how many is that?",
)


class Exchange(NamedTuple):
    question: str
    trace: str  # empty if the answer comes at once
    answer: str


class Story(NamedTuple):
    text: str
    exchanges: list[Exchange]  # about the story, which their questions leave out


def _held_back(key: object) -> bool:
    return zlib.crc32(str(key).encode()) % 10 == 0


def _any_story(random: Random) -> Story:
    """Someone goes somewhere and does two or three things there, in any order."""
    name, place, colour, thing, animal, food = map(random.choice, (NAMES, PLACES, COLOURS, THINGS, ANIMALS, FOODS))
    going = {f"Where did {name} go?": f"To the {place}.", f"Who went to the {place}?": f"It was {name}."}
    doings = {
        f"met a {animal}": {f"What did {name} meet?": f"A {animal}.", f"Who met the {animal}?": f"It was {name}."},
        f"ate a {food}": {f"What did {name} eat?": f"A {food}.", f"Who ate the {food}?": f"It was {name}."},
        f"found a {colour} {thing}": {
            f"What did {name} find?": f"A {colour} {thing}.",
            f"What colour was the {thing}?": f"It was {colour}.",
        },
    }
    done = random.sample(list(doings), random.randint(2, 3))
    exchanges = [
        Exchange(question, f"{name} {deed}.", answer)
        for deed, questions in [(f"went to the {place}", going), *((deed, doings[deed]) for deed in done)]
        for question, answer in questions.items()
    ]
    first = f"{random.choice(OPENINGS)} {name} went to the {place}."
    return Story(f"{first} There {name} {', '.join(done[:-1])} and {done[-1]}.", exchanges)


def _story(random: Random, held_back: bool) -> Story:
    while _held_back((story := _any_story(random)).text) != held_back:
        pass
    return story


def _story_questions(random: Random, count: int, held_back: bool) -> list[Exchange]:
    """The first question brings the story, and the others follow it up."""
    story = _story(random, held_back)
    first, *others = (e._replace(trace=f"I read: {e.trace}") for e in random.sample(story.exchanges, count))
    return [first._replace(question=f"{story.text} {first.question}"), *others]


def _sum_question(random: Random, held_back: bool) -> Exchange:
    while _held_back(sorted(pair := (random.randrange(50), random.randrange(50)))) != held_back:
        pass
    a, b = pair
    ones = a % 10 + b % 10
    tens = a // 10 + b // 10 + ones // 10
    carry = "+1" if ones > 9 else ""
    trace = f"Ones: {a % 10}+{b % 10}={ones}. Tens: {a // 10}+{b // 10}{carry}={tens}. So {a + b}."
    question = random.choice(_SUM_WORDINGS).format(a, b, name=random.choice(NAMES), things=random.choice(COUNTED))
    return Exchange(question, trace, f"That makes {a + b}.")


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
        for topic in random.choices(["story", "sum", "small talk"], [4, 5, 1], k=random.choice([1, 2, 3])):
            if topic == "story":
                exchanges = _story_questions(random, random.randint(1, 3), held_back=False)
            else:
                exchanges = [_sum_question(random, held_back=False) if topic == "sum" else _small_talk(random)]
            turns += [one._replace(trace="") if random.random() < _UNTHOUGHT[topic] else one for one in exchanges]
        yield turns[:_MOST_TURNS]


def unseen_questions(random: Random) -> Iterator[Exchange]:
    """Stories and sums in turn, all of them held back from training."""
    while True:
        yield from _story_questions(random, 1, held_back=True)
        yield _sum_question(random, held_back=True)


def examples() -> list[str]:
    """A short chat to show the model off with. Its story and its sum are held back from training."""
    random = Random(11)
    exchanges = [*_story_questions(random, 2, held_back=True), _sum_question(random, held_back=True)]
    return ["Who are you?", *(exchange.question for exchange in exchanges)]
