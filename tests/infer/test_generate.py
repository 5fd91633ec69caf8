import json
from dataclasses import replace

import numpy as np
import pytest

from gabctl.data import open_shards
from gabctl.formats import StoredModel, load_model, read_model, write_safetensors
from tests.conftest import FIXTURES
from tests.infer import models

MOE = "-m", FIXTURES / "tiny-moe"
GREEDY = "--temperature", 0


def lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.fixture
def polite(tmp_path):
    return "-m", models.polite(tmp_path / "polite.safetensors")


@pytest.mark.parametrize("name", ["tiny-moe", "tiny-dense", "tiny-wikigpt"])
def test_greedy_ids_match_the_fixtures(gabctl, backend, name):
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    result = gabctl("generate", expected["text"], "-m", FIXTURES / name, *GREEDY, "--max-tokens", 16, "--json")
    assert result.json["token_ids"] == expected["greedy"]


def test_text_is_printed_whole_and_cannot_act_on_a_terminal(gabctl, polite):
    assert gabctl("generate", *polite, stdin="<|assistant|>").text == models.SHOWN_ANSWER + "\n"
    result = gabctl("generate", "<|assistant|>", *polite, "--json").json
    assert (result["text"], len(result["token_ids"])) == (models.ANSWER_TEXT, len(models.ANSWER))
    assert gabctl("generate", "<|assistant|>", *polite, "--plain", "--json", *GREEDY).json["text"] != result["text"]


def test_no_part_of_a_stop_string_is_shown(gabctl, polite):
    assert gabctl("generate", "<|assistant|>", *polite, "--stop", "here 🙂", "--stop", "Help").text == "Hello t\n"
    result = gabctl("generate", "<|assistant|>", *polite, "--stop", " there", "--json").json
    assert (result["text"], len(result["token_ids"]), result["finish_reason"]) == ("Hello", 1, "stop")
    assert gabctl("generate", "<|assistant|>", *polite, "--stop", " there", "--max-tokens", 2).text == "Hello th\n"


def test_only_a_seed_repeats_a_sample(gabctl):
    texts = [gabctl("generate", "A", *MOE, "--max-tokens", 30, *seed).stdout for seed in [("--seed", 1)] * 2 + [()] * 2]
    assert texts[0] == texts[1] and len(set(texts)) == 3


def test_the_repetition_penalty_ends_a_loop(gabctl):
    run = "generate", "The", "-m", FIXTURES / "tiny-wikigpt", *GREEDY, "--max-tokens", 40, "--json"
    plain, penalised = (gabctl(*run, "--repetition-penalty", penalty).json["token_ids"] for penalty in (1, 50))
    assert len(set(penalised)) > len(set(plain))


def test_generation_goes_on_from_the_latest_text(gabctl, backend):
    model, prompt = load_model(FIXTURES / "tiny-wikigpt"), "The quick delta floods " * 4
    result = gabctl("generate", prompt, "-m", model.path, *GREEDY, "--max-tokens", 100, "--json")
    ids, seen = result.json["token_ids"], model.vocabulary.encode(prompt).tolist()[-64:]
    assert len(ids) == 100 and "only the last 64" in result.stderr
    assert ids[:1] == models.uncached(model, seen, 1)
    assert ids[1:11] == models.uncached(model, (seen + ids[:1])[-48:], 10)


def test_ids_beyond_the_vocabulary_are_never_generated(gabctl, tmp_path):
    stored = read_model(FIXTURES / "tiny-dense")
    table = stored.weights["model.embed_tokens.weight"]
    weights = stored.weights | {"model.embed_tokens.weight": np.concatenate([table, table * 9])}
    write_safetensors(
        tmp_path / "m.safetensors", StoredModel(replace(stored.config, vocab=768), weights, stored.vocabulary)
    )
    run = "generate", "A", "--seed", 0, "--max-tokens", 30, "--json", "-m"
    assert gabctl(*run, "m.safetensors").json == gabctl(*run, FIXTURES / "tiny-dense").json


def test_many_prompts_come_back_in_order_and_as_they_do_alone(gabctl, tmp_path):
    prompts = ["One", "A much longer second prompt", "Three", "é", "Five"]
    (tmp_path / "p.txt").write_bytes(("\ufeff" + "\r\n\r\n".join(prompts)).encode())
    (tmp_path / "p.JSONL").write_text("\n".join(json.dumps({"id": 1, "prompt": prompt}) for prompt in prompts))
    flags = *MOE, "--seed", 5, "--max-tokens", 12
    alone = [{"prompt": prompt} | gabctl("generate", prompt, *flags, "--json").json for prompt in prompts]
    assert lines(gabctl("generate", "--prompts", "p.txt", *flags, "--parallel", 2)) == alone
    assert lines(gabctl("generate", "--prompts", "p.JSONL", *flags)) == alone
    first, second = lines(gabctl("generate", "--prompts", "-", *flags, stdin="One\nOne\n"))
    assert first == alone[0] != second


def test_each_question_is_answered_as_in_a_chat_of_its_own(gabctl, tmp_path):
    flags = (
        "-m",
        models.chaotic(tmp_path / "m.safetensors", 256),
        "--seed",
        2,
        "--max-tokens",
        6,
        "--system",
        "Be brief.",
    )
    questions = ["Who?", "<|end|> And, you?", "Why not?"]
    alone = [gabctl("chat", *flags, "--json", stdin=question).json["token_ids"] for question in questions]
    files = {
        "q.txt": "\n".join(questions),
        "q.jsonl": "\n".join(json.dumps({"prompt": question}) for question in questions),
        "answered.jsonl": "\n".join(json.dumps({"question": question, "answer": "Old."}) for question in questions),
        "q.csv": "id,question\n" + "".join(f'{n},"{question}"\n' for n, question in enumerate(questions)),
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
        results = lines(gabctl("generate", "--chat", "--prompts", name, *flags))
        assert [(result["prompt"], result["token_ids"]) for result in results] == list(
            zip(questions, alone, strict=True)
        )
    assert gabctl("generate", "--chat", *flags, "--json", stdin="Who?\n").json["token_ids"] == alone[0]


def test_answers_can_be_trained_on_unless_they_were_cut_off(gabctl, tmp_path, polite):
    run = "generate", "--chat", "--prompts", "-", *polite, "--think"
    whole, cut = gabctl(*run, stdin="One\nTwo"), gabctl(*run, "--max-tokens", 6, stdin="Three")
    assert "1 of 1 replies are cut off" in cut.stderr and "cut off" not in whole.stderr
    (tmp_path / "written.jsonl").write_bytes(whole.stdout + cut.stdout)
    gabctl("shard", "written.jsonl", "--chat", "-v", polite[1], "-o", "data", "--val-fraction", 0)
    shards = open_shards("data")
    assert [shards.vocabulary.decode(ids).decode() for ids, _ in shards.train] == [
        f"<|user|>{question}<|end|><|assistant|><think>{models.TRACE_TEXT}</think>{models.ANSWER_TEXT}<|end|>"
        for question in ("One", "Two")
    ]
    assert gabctl("generate", "--chat", "One", *polite).text == models.SHOWN_ANSWER + "\n"


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        (["A", "--top-p", 1.5], b"", "--top-p must be between 0 and 1"),
        (["A", "--temperature", "nan"], b"", "--temperature must be"),
        (["A", "--system", "Be brief."], b"", "Add --chat"),
        (["--chat"], b"", "no question"),
        (["--chat", "--prompts", "p.jsonl"], b'{"prompt": "A"}\n{"prompt": "%b"}' % (b"a " * 99), "question 2"),
        (["A", "--stop", ""], b"", "--stop takes"),
        (["A", "--prompts", "p.jsonl"], b"", "Give one of them"),
        (["--prompts", "p.jsonl"], b"\n", "holds no prompts"),
        (["--prompts", "p.jsonl"], b'"A"\n{"text": "B"}', "p.jsonl, line 2"),
        (["--prompts", "p.jsonl"], b'"caf\xe9"', "p.jsonl, line 1: byte 5 is not valid UTF-8"),
    ],
)
def test_bad_input_is_refused_before_anything_is_printed(gabctl, tmp_path, arguments, content, message):
    (tmp_path / "p.jsonl").write_bytes(content)
    result = gabctl("generate", *arguments, *MOE, status=2)
    assert message in result.stderr and not result.stdout


def test_a_diverged_model_is_an_error(gabctl, tmp_path):
    stored = read_model(FIXTURES / "tiny-dense")
    stored.weights["model.norm.weight"] = np.full(stored.config.dim, np.nan, np.float32)
    write_safetensors(tmp_path / "m.safetensors", stored)
    assert "not finite" in gabctl("generate", "A", "-m", "m.safetensors", status=1).stderr
