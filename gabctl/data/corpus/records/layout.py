"""Which fields of a record hold what, going by their names."""

import difflib
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from gabctl.data.corpus.records.reading import Reading
from gabctl.data.corpus.records.values import BadRecord
from gabctl.tokenizer.messages import TRACES

_TEXTS = ("text", "content", "document", "body", "article", "story", "code", "markdown", "raw_content")
_MESSAGE_LISTS = ("messages", "conversations", "conversation", "dialogue", "dialog", "turns", "chat")
_QUESTIONS = ("instruction", "question", "prompt", "query", "problem", "input")
_REPLIES = ("output", "answer", "completion", "response", "reply", "generation", "solution", "target")
_CLASSIFIED = ("text", "sentence")
_EXCHANGES = (  # the likeliest first
    *product(["instruction"], ["output", "response"]),
    *product(["question"], ["answer", "response"]),
    *product(["prompt"], ["completion", "response"]),
    *product(_QUESTIONS, _REPLIES),
    ("message_1", "message_2"),
    ("questions", "answers"),
    ("q", "a"),
    *product(["user", "human"], ["assistant"]),
    *product(_CLASSIFIED, ["label_text", "label"]),
)
_CONTEXTS = ("input", "context", "article", "passage")
WEIGHTS = ("weight", "loss_weight", "train", "training")
_VERDICTS = ("correct", "is_correct", *WEIGHTS)  # of the record's usual reply

# Fields that change a conversation's meaning in a way that cannot be learnt, and what to say when one is filled in.
_PAIR = 'makes this a preference pair, which `gabctl dpo` learns. For the better reply alone, pass --reply-field "{}"'
_OVERRIDE = "To learn without it, name what to read with --field, or with --prompt-field and --reply-field"
_REFUSED = {
    **dict.fromkeys(
        ("image", "images", "video", "videos", "audio", "audios"), f"is not text, and the reply needs it. {_OVERRIDE}"
    ),
    **dict.fromkeys(
        ("choices", "options", "b", "option_b", "documents", "chat_template_kwargs"),
        f"belongs in the prompt, but has no standard wording there. {_OVERRIDE}",
    ),
    **dict.fromkeys(
        ("corrected", "revision", "critiques"), "makes the reply a draft. Name the reply to learn with --reply-field"
    ),
}
_PAIRS = {
    "rejected": "chosen",
    "rejected_response": "chosen_response",
    "rejected_messages": "chosen_messages",
    "non_preferred_output": "preferred_output",
}
_BOOKKEEPING = re.compile(r"(^|[ _-])(id|no|nr|number|index|date|time|timestamp|at|url|unnamed: \d+)$|^#?$")


class Layout(NamedTuple):
    """A document has `text`. A conversation has `messages`, a `question` and `answer`, or some of each."""

    text: str | None = None
    messages: str | None = None  # a list of messages, or text with the markers written out
    question: tuple[str, ...] = ()  # the parts of the user's turn
    answer: str | None = None
    rejected: str | None = None  # in a pair, whose chosen reply is the `answer`
    system: str | None = None
    history: str | None = None
    thinking: str | None = None
    tools: str | None = None
    verdict: str | None = None  # whether the reply is good
    split: str | None = None  # which part of a data set the record is in
    refused: tuple[tuple[str, str], ...] = ()  # a field that must be empty, and why
    fields: tuple[str, ...] = ()  # all that the record has
    plain: bool = False  # it is a question and a reply, and nothing else
    whole: bool = False  # every field is kept

    @property
    def needed(self) -> list[str]:
        names = [*(part for part in self if isinstance(part, str)), *self.question, *dict(self.refused)]
        return list(dict.fromkeys(names))

    @property
    def columns(self) -> list[str]:
        """Those of a table that are read."""
        return list(dict.fromkeys([*self.needed, *filter(None, self.fields)])) if self.whole else self.needed

    def describe(self) -> str | None:
        """What each field is taken for, where a user may expect otherwise: a ticket's "System" is no system message."""
        unread = [name for name in self.fields if name not in self.needed and not _BOOKKEEPING.search(name.lower())]
        roles = {"system message": self.system, "trace": self.thinking}
        taken = "".join(f", the {role} {name}" for role, name in roles.items() if name)
        if not (self.question and self.answer and (unread or taken)):
            return None
        read = f"the question is {' + '.join(self.question)}{taken} and the reply {self.answer}"
        read += f", preferred to {self.rejected}" * bool(self.rejected)
        return f"{read}. Not read: {_listed(unread)}" if unread else read


def _listed(names: Sequence[str]) -> str:
    return ", ".join(name[:40] for name in names[:40] if name) or "(none)"


class _Names:
    """A record's field names, found in any letter case."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = names
        self._spelt = {"_".join(name.lower().split()): name for name in names} | {name: name for name in names}

    def all(self, wanted: Sequence[str]) -> list[str]:
        return [self._spelt[name] for name in wanted if name in self._spelt]

    def first(self, *wanted: str) -> str | None:
        return next(iter(self.all(wanted)), None)

    def named(self, name: str, flag: str) -> str:
        if (found := self.first(name, "_".join(name.lower().split()))) is not None:
            return found
        close = self.all(difflib.get_close_matches(name.lower(), self._spelt, 1))
        remedy = f"Did you mean {flag} {shlex.quote(close[0])}? Name that" if close else f"Choose one with {flag}"
        raise self.fault(f'there is no field "{name}"', remedy)

    def fault(self, cause: str, remedy: str) -> BadRecord:
        return BadRecord(f"{cause}; the fields are: {_listed(self._names)}. {remedy}")

    def suggestion(self, question: str | None, answer: str | None) -> str:
        """The flags for the two fields that most look like a question and its reply."""
        if len(self.all(["role", "content"])) == 2:
            return "It is a single message. Put each conversation's messages in one list"
        likely = [name for name in self._names if not _BOOKKEEPING.search(name.strip().lower())]
        questions = [question, *self.all([*_QUESTIONS, *_TEXTS, "description", "message"]), *likely]
        question = next((name for name in questions if name and name != answer), None)
        answers = [answer, *self.all([*_REPLIES, "label", "category", "summary"]), *reversed(likely)]
        answer = next((name for name in answers if name and name != question), None)
        if not question or not answer:
            return "Name its list of messages with --field"
        flags = f"--prompt-field {shlex.quote(question[:40])} --reply-field {shlex.quote(answer[:40])}"
        return f"Name the question and the reply, as in {flags}, or a list of messages with --field"


def _exchange(names: _Names, question: str | None, answer: str | None) -> tuple[str | None, str | None]:
    """The question and the reply, of which the user may have named either."""
    for usual_question, usual_answer in _EXCHANGES:
        found = question or names.first(usual_question), answer or names.first(usual_answer)
        if all(found) and found[0] != found[1]:
            return found
    return question, answer


def _question_parts(names: _Names, question: str) -> list[str]:
    if question in names.all(_CLASSIFIED):
        return [*names.all(_QUESTIONS), question]
    contexts = names.all(_CONTEXTS) or names.all(["text"]) if question in names.all(_QUESTIONS) else []
    return [*names.all(["instruction"]), question, *contexts]


def _conversation(names: _Names, messages: str | None, question: Sequence[str], answer: str | None) -> Layout:
    def other(*wanted: str) -> str | None:
        return next((name for name in names.all(wanted) if name not in (*question, answer)), None)

    # Beside a column of the user's own naming, "history" or "tools" may mean anything.
    usual = not question or question[0] in names.all(_QUESTIONS)
    is_class = bool(question) and question[0] in names.all(_CLASSIFIED)  # a label is then about the text
    verdicts = _VERDICTS if not answer or answer in names.all(_REPLIES) else ()
    return Layout(
        messages=messages,
        question=tuple(name for name in dict.fromkeys(question) if name != answer),
        answer=answer,
        system=other("system", "system_prompt"),
        history=other("history") if usual else None,
        thinking=other(*TRACES),
        tools=other("tools", "functions") if usual else None,
        verdict=other("kto_tag", *verdicts, *["label"] * (not is_class)),
    )


def _refusals(names: _Names, layout: Layout, reply_named: bool) -> tuple[tuple[str, str], ...]:
    reasons = _REFUSED | {worse: _PAIR.format(better) for worse, better in _PAIRS.items() if names.first(better)}
    if reply_named:
        reasons = {name: reason for name, reason in reasons.items() if _OVERRIDE in reason}
    found = [(name, reason) for usual, reason in reasons.items() for name in names.all([usual])]
    return tuple((name, reason) for name, reason in found if name not in layout.needed)


def _find_conversation(names: _Names, prompts: list[str], reply: str | None, replies: bool) -> Layout | None:
    prompt = prompts[0] if prompts else None
    messages = None if prompt else names.first(*_MESSAGE_LISTS)
    question, answer = (None, reply or names.first(*_REPLIES)) if messages else _exchange(names, prompt, reply)
    if not messages and not question and not replies:
        question = names.first(*_QUESTIONS, *_TEXTS)
    if not (messages or (question and (answer or not replies)) or (reply and reply in names.all([*_PAIRS.values()]))):
        return None
    parts = prompts if len(prompts) > 1 or not question else _question_parts(names, question)
    layout = _conversation(names, messages, parts, answer)
    if prompt and (reply or not replies):
        return layout
    return layout._replace(refused=_refusals(names, layout, reply is not None or not replies))


def _find_layout(fields: tuple[str, ...], reading: Reading) -> Layout:
    names, chat, field, replies = _Names(fields), reading.chat, reading.field, reading.replies
    if field is not None:
        field = names.named(field, "--field")
        return _conversation(names, field, (), None) if chat else Layout(text=field)
    prompts = [names.named(name, "--prompt-field") for name in reading.prompt_fields]
    prompt, reply = next(iter(prompts), None), reading.reply_field and names.named(reading.reply_field, "--reply-field")
    if chat is False and (prompt or reply):
        raise BadRecord("--prompt-field and --reply-field make conversations. Add --chat")
    text = None if prompt or reply else names.first(*_TEXTS)
    if text and not chat:
        return Layout(text=text)
    conversation = _find_conversation(names, prompts, reply, replies)
    if conversation and chat is not False:
        return conversation
    if chat is False:
        remedy = "Read conversations with --chat, choose" if conversation else "Choose"
        raise names.fault("no usual text field was found", f"{remedy} one with --field")
    if not prompt and not reply:
        for worse, better in _PAIRS.items():
            if len(names.all([worse, better])) == 2:
                raise BadRecord(f'"{worse}" {_PAIR.format(better)}')
        if whole := names.first("data") or text:
            # Should it hold no conversation, the error suggests two other fields.
            return _conversation(names, whole, (), None)
        if not replies and len(fields) == 1 and re.fullmatch(r"\w+( \w+)?", fields[0]):  # a name, not a question
            return Layout(question=fields)
    raise no_conversation(fields, prompt, reply)


def no_conversation(fields: tuple[str, ...], prompt: str | None = None, reply: str | None = None) -> BadRecord:
    names = _Names(fields)
    return names.fault("no conversation was found", names.suggestion(prompt, reply))


def _find_pair(fields: tuple[str, ...], reading: Reading) -> Layout:
    if reading.field or reading.reply_field:
        raise BadRecord('the replies of a pair are "chosen" and "rejected". Leave out --field and --reply-field')
    names = _Names(fields)
    for rejected, chosen in _PAIRS.items():
        if len(sides := names.all([chosen, rejected])) == 2:
            layout = _find_layout(fields, replace(reading, reply_field=sides[0]))
            return layout._replace(rejected=sides[1], thinking=None, verdict=None)
    raise names.fault("no pair of replies was found", 'Name them "chosen" and "rejected"')


@lru_cache(1024)
def find_layout(fields: tuple[str, ...], reading: Reading) -> Layout:
    layout = (_find_pair if reading.pairs else _find_layout)(fields, reading)
    if reading.whole:
        layout = layout._replace(answer=None, thinking=None, verdict=None, whole=True)
    plain = layout == Layout(question=layout.question, answer=layout.answer) and bool(layout.question and layout.answer)
    plain &= "text" not in map(str.lower, layout.question[1:])
    split = _Names(fields).first("split")
    return layout._replace(fields=fields, plain=plain, split=None if split in layout.needed else split)
