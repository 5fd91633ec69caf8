"""Shards made with a character vocabulary, and with an open model's tokenizer and template."""

import json
from pathlib import Path

import pytest

from gabctl.data import open_shards, seen_questions
from gabctl.errors import InputError
from gabctl.tokenizer import Chat, Message, read_vocabulary
from tests.data.corpora import VOCAB, json_lines, prose, write_documents
from tests.data.recipe import RECIPE
from tests.tokenizer.open_models import KINDS, byte_level, library, write_tokenizer

ENGLISH = [f"the keeper counted {number} ships before the storm" for number in range(200)]
CHINESE = "灯塔看守人在冬季风暴来临前数了船。\n" * 200


def sharded(gabctl, *arguments, **options):
    gabctl("shard", *arguments, "-o", "out", "--force", **options)
    return open_shards("out")


@pytest.fixture
def characters(gabctl):
    gabctl("train-bpe", write_documents("english.jsonl", ENGLISH), "--chars")
    Path("chinese.txt").write_text(CHINESE)
    Path("accents.txt").write_text("the keeper counted the ships béfore the storm\n" * 3)


def test_shard_counts_the_characters_that_a_vocabulary_lacks_and_refuses_too_many(gabctl, characters):
    command = "shard", "english.jsonl", "-v", "vocab.json", "-o", "out", "--json", "--quiet"
    for inputs in ["chinese.txt"], ["--val", "chinese.txt"]:
        assert "lacks 3,400 of the text's characters" in gabctl(*command, *inputs, status=2).stderr
        assert not [*Path().glob("out"), *Path().glob(".*")]
    for _ in range(2):
        result = gabctl(*command, "--val", "accents.txt")
        assert result.json["lacking_characters"] == 3
        assert "lacks 3 of the text's characters, such as 'é'" in result.stderr
    assert open_shards("out").manifest.val_lacking == {"é": 3}


def test_eval_counts_them_too_and_gives_no_score_to_a_text_that_is_lost(gabctl, characters):
    Path("tiny.toml").write_text(RECIPE)
    sharded(gabctl, "english.jsonl", "-v", "vocab.json")
    gabctl("pretrain", "tiny.toml", "--data", "out", "-o", "run", "--threads", 1)
    refused = gabctl("eval", "chinese.txt", "-m", "run", "--json", status=2)
    assert "lacks 3,400" in refused.stderr
    assert not refused.stdout
    assert "lacks 3 of" in gabctl("eval", "accents.txt", "-m", "run", "--quiet").stderr


@pytest.mark.parametrize("kind", ["dated", "bracketed", "headed"])
def test_documents_have_the_librarys_ids_between_the_models_own_start_and_end(gabctl, kind):
    file = write_tokenizer(Path("model"), kind) / "tokenizer.json"
    documents = ["A short one.", prose(0, 12_000), "And the last."]
    made = sharded(gabctl, write_documents("a.jsonl", documents), "-v", file, "--val-fraction", 0)
    encode, end = library(file, start=True), 0 if kind == "dated" else 2
    expected = [number for text in documents for number in (*encode(text), end)]
    assert len(made.train) > 3 == made.manifest.documents
    assert made.train.read(0, 10**7).tolist() == expected


@pytest.mark.parametrize("kind", ["dated", "bracketed"])
def test_a_held_out_tail_goes_on_from_its_head(gabctl, kind):
    file = write_tokenizer(Path("model"), kind) / "tokenizer.json"
    made = sharded(gabctl, "-", "-v", file, stdin=prose(0, 300))
    assert made.manifest.val_documents == 1
    whole = [*made.train[0].ids.tolist(), *made.val[0].ids.tolist()]
    assert whole[:-1] == library(file, start=True)(prose(0, 300))


def test_ids_above_65535_are_kept(gabctl):
    file = write_tokenizer(Path("model"), "dated") / "tokenizer.json"
    file.write_text(json.dumps(byte_level([f"[{number}]" for number in range(66_000)])))
    ids = sharded(gabctl, "-", "-v", file, "--val-fraction", 0, stdin="The [65999] ships").train[0].ids.tolist()
    assert ids[:-1] == library(file)("The [65999] ships")
    assert max(ids) > 65_535


def turns(*contents):
    return [Message(("user", "assistant")[index % 2], content) for index, content in enumerate(contents)]


CHATS = [
    turns("What is 20 + 22?", "That makes 42."),
    turns("A story.\nWho counted?", "The keeper.", "And then?", "Storms."),
    [Message("system", "Be brief."), *turns("How many ships?", "365")],
]


def chat_lines(chats):
    return json_lines({"messages": [{"role": one.role, "content": one.content} for one in chat]} for chat in chats)


@pytest.mark.parametrize("kind", ["dated", "bracketed", "base"])
def test_conversations_are_in_the_models_template_which_stays_with_them(gabctl, kind):
    file = write_tokenizer(Path("model"), kind) / "tokenizer.json"
    made = sharded(gabctl, "-", "--chat", "-v", file, "--val-fraction", 0, stdin=chat_lines(CHATS[:2]))
    vocabulary = read_vocabulary(file)
    for (ids, scored), chat in zip(made.train, CHATS[:2], strict=True):
        prompt = vocabulary.template.prompt(Chat(chat[:1]))
        assert (ids[: len(prompt)].tolist(), scored.argmax()) == (prompt, len(prompt))
    made.require_vocabulary(vocabulary.tuned(), "the tuned model")
    assert "«That makes 42." in gabctl("inspect", "out", "--json").json["sample"].replace("« ", "«")


def test_conversations_in_another_template_are_refused_and_are_not_up_to_date(gabctl):
    Path("chats.jsonl").write_text(chat_lines(CHATS))
    file = write_tokenizer(Path("model"), "dated") / "tokenizer.json"
    made = sharded(gabctl, "chats.jsonl", "--chat", "-v", file)
    config = file.with_name("tokenizer_config.json")
    fields = json.loads(config.read_text())
    config.write_text(json.dumps(fields | {"chat_template": "Hello.\n" + fields["chat_template"]}))
    with pytest.raises(InputError, match=r"chat template .* again with -v model"):
        made.require_vocabulary(read_vocabulary(file), "model")
    gabctl("shard", "chats.jsonl", "--chat", "-v", file, "-o", "out", status=2)


@pytest.mark.parametrize("kind", ["gab", *KINDS])
def test_a_question_is_seen_if_a_training_reply_answers_just_that(gabctl, kind):
    file = VOCAB if kind == "gab" else write_tokenizer(Path("model"), kind) / "tokenizer.json"
    Path("held.jsonl").write_text(chat_lines([turns("Held out?", "Yes.")]))
    chats = CHATS[:2] if kind == "bracketed" else CHATS  # that template takes no system message
    made = sharded(gabctl, "-", "--chat", "-v", file, "--val", "held.jsonl", stdin=chat_lines(chats))
    seen = [message.content for chat in chats for message in chat if message.role == "user"]
    unseen = ["What is 20 + 2", "20 + 22?", "Who counted?", "That makes 42.", "Held out?", "Be brief."]
    assert seen_questions(made, [*seen, *unseen]) == [True] * len(seen) + [False] * len(unseen)
