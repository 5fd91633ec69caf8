"""`eval --answers`"""

import json
from pathlib import Path

import pytest

from gabctl.formats import load_model
from gabctl.infer.answers.asking import Question, answer_all
from gabctl.infer.answers.matching import matches
from gabctl.infer.engine import Engine
from gabctl.infer.settings import Settings
from gabctl.tokenizer import Chat, Message
from tests.infer import models
from tests.infer.test_eval import MOE, prose, write_lines
from tests.infer.test_generate import lines


def saying(text, name="m.safetensors"):
    return models.scripted(Path(name), [["<|assistant|>", text.encode(), "<|end|>"]])


def expecting(*answers):
    records = [{"question": f"Question {number}?", "answer": answer} for number, answer in enumerate(answers)]
    return "eval", "--answers", write_lines(Path("q.jsonl"), records)


def test_answers_are_scored_by_exact_match_and_think_where_the_expected_one_does(gabctl, tmp_path):
    chains = [["<|assistant|>", b"No.", "<|end|>"], ["<think>", b"Hm.", "</think>", b" Yes.", "<|end|>"]]
    model = models.scripted(tmp_path / "m.safetensors", chains)
    expected = ["No.", "<think>Other words.</think>Yes.", "no.", "Yes."]
    records = [{"question": "Is it?", "answer": answer} for answer in expected]
    path = write_lines(tmp_path / "q.jsonl", [*records, {"question": "word " * 300, "answer": "No."}])
    run = "eval", "--answers", path, "-m", model
    result = gabctl(*run, "--json")
    assert [result.json[key] for key in ("exact_match", "correct", "questions")] == [0.4, 2, 5]
    assert "from question 5" in result.stderr
    assert gabctl(*run, "--no-think", "--json").json["correct"] == 1
    assert "40.0% ± 24.5%" in gabctl(*run, "--min-exact-match", 0.4).text
    assert "below the limit" in gabctl(*run, "--min-exact-match", 0.5, status=1).stderr


def test_traces_and_tables_are_read_as_shard_reads_them(gabctl, tmp_path):
    chains = [["<|assistant|>", b"No.", "<|end|>"], ["<think>", b"Hm.", "</think>", b"Yes.", "<|end|>"]]
    model = models.scripted(tmp_path / "m.safetensors", chains)
    replies = [{"content": text} for text in ("\n<think>A</think>\n\nYes.", "A\n</think>\n\nYes.")]
    replies += [{"content": "Yes.", key: "A"} for key in ("reasoning_content", "reasoning", "thinking")]
    replies += [{"content": "<think>A</think>Yes.", "thinking": "A"}]
    asked = {"role": "user", "content": "Is it?"}
    write_lines(Path("q.jsonl"), [{"messages": [asked, {"role": "assistant"} | reply]} for reply in replies])
    assert gabctl("eval", "--answers", "q.jsonl", "-m", model, "--json").json["correct"] == len(replies)
    Path("q.CSV").write_bytes('\ufeffTest set;\r\n\r\nFrage;Antwort\r\n"A; b?";No.\r\nC?;No.\r\nD?;So.\r\n'.encode())
    fields = "--prompt-field", "Frage", "--reply-field", "Antwort"
    score = gabctl("eval", "--answers", "q.CSV", *fields, "-m", model, "--json").json
    assert (score["correct"], score["questions"]) == (2, 3)


@pytest.mark.parametrize(
    ("rule", "answer", "right", "wrong"),
    [
        ("exact", " Yes\n", ["Yes"], ["yes", "Yes."]),
        ("number", "3 bags make $1,200.50.", ["1200.5", "So 7.\n#### 1,200.500"], ["3", "200.50", "50", "-1200.5"]),
        ("number", "It is −4", ["-4", "-4.0"], ["4"]),
        ("number", "9 - 5 = 4, so 4", ["4"], ["-4"]),
        ("number", "So \\boxed{\\frac{1}{2}} of 8", ["0.5", ".5", "2/4"], ["2", "3/2", "8"]),
        ("number", "#### 7\nThen 9", ["7"], ["9"]),
        ("number", "At 3:30", ["3:30"], ["30", "4:30"]),
        ("number", "1/0", ["1/0"], ["0", "1"]),
        ("number", "1e-05", ["0.00001"], ["5"]),
        ("number", "None", [], ["0", "None"]),
        ("json", '```json\n{"b": [1, {"c": null}], "a": 2.50}\n```', ['{"a":2.5,"b":[1.0,{"c":null}]}'], ['{"a":2.5}']),
        ("json", '{"a": 1}', [], ['{"a": true}', '{"a": "1"}', '{"a": [1]}', '{"a": 1, "b": null}']),
        ("json", '{"a": {"b": 1}}', [], ['{"a.b": 1}', '{"a": {}}']),
        ("json", '{"a": 1} and so on', [], ['{"a": 1}']),
        ("json", "[" * 5000, [], ["[]"]),
        ("contains", "It is IRRELEVANT,  in\nNew York: 42 or 4.5.", ["irrelevant", "in new york", "42"], ["relevant"]),
        ("contains", "42 or 4.5 in C++.", ["4.5", "c++"], ["4", "5", "2", ""]),
        ("contains", "答案是北京市", ["北京"], ["上海"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_each_rule_takes_what_it_should_and_nothing_else(rule, answer, right, wrong):
    assert [expected for expected in right + wrong if matches(rule, answer, expected)] == right


def test_the_rule_decides_the_score_and_numbers_get_a_second_one_unasked(gabctl):
    run = *expecting("42", "42.0", "7", "4"), "-m", saying("It is 42.")
    unasked = gabctl(*run, "--json").json
    assert (unasked["match"], unasked["exact_match"], unasked["number_match"]) == ("exact", 0, 0.5)
    assert [miss["expected"] for miss in unasked["misses"]] == ["7", "4", "42", "42.0"]
    scores = {rule: gabctl(*run, "--match", rule, "--json").json["correct"] for rule in ("exact", "number", "contains")}
    assert scores == {"exact": 0, "number": 2, "contains": 1}
    assert "number match" in gabctl(*run, "--match", "number", "--min-exact-match", 0.5).text
    refused = gabctl(*expecting("42", "many"), "-m", "m.safetensors", "--match", "number", status=2)
    assert "question 2" in refused.stderr and "no number" in refused.stderr
    assert "Add --answers" in gabctl("eval", "q.jsonl", "-m", MOE, "--match", "json", status=2).stderr


def test_examples_hold_every_answer_in_order_and_replace_nothing_unasked(gabctl):
    run = *expecting("no", "yes", "\x1b[2Jno"), "-m", saying("yes")
    shown = gabctl(*run, "--examples", "out.jsonl").text
    assert "Question 2?" in shown and "\\x1b[2Jno" in shown and "Question 1?" not in shown
    assert [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()] == [
        {"question": f"Question {number}?", "expected": expected, "answer": "yes", "correct": expected == "yes"}
        for number, expected in enumerate(["no", "yes", "\x1b[2Jno"])
    ]
    assert "--force" in gabctl(*run, "--examples", "out.jsonl", status=2).stderr
    assert "also an input" in gabctl(*run, "--examples", "q.jsonl", "--force", status=2).stderr
    other = saying("no", "n.safetensors")
    _, second = lines(gabctl(*run, "-m", other, "--examples", "out.jsonl", "--force", "--json"))
    written = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [(one["model"], one["answer"]) for one in written[2:4]] == [("m.safetensors", "yes"), (str(other), "no")]
    assert second["exact_match_difference"] == 0


def test_a_few_classes_get_a_confusion_table(gabctl):
    run = *expecting("bug", "billing", "bug", "billing", "bug"), "-m"
    assert gabctl(*run, saying("bug"), "--json").json["confusion"] == {
        "billing": {"billing": 0, "bug": 2, "(other)": 0},
        "bug": {"billing": 0, "bug": 3, "(other)": 0},
    }
    rows = [line.split() for line in gabctl(*run, saying("A bug?", "n.safetensors")).text.splitlines()]
    assert ["billing", "bug", "(other)"] in rows and ["bug", "·", "·", "3"] in rows
    loose = gabctl(*run, "n.safetensors", "--match", "contains", "--json").json
    assert loose["confusion"]["billing"]["bug"] == 2
    assert "confusion" not in gabctl(*expecting("a", "b", "c"), "-m", "m.safetensors", "--json").json


def test_json_gets_a_score_for_each_field(gabctl):
    expected = [{"to": {"city": "Oslo"}, "n": 2}, {"n": 3, "to": {"city": "Oslo"}}, {"n": 2, "note": None}]
    run = *expecting(*map(json.dumps, expected)), "-m"
    score = gabctl(*run, saying('{"n":2,"to":{"city":"Oslo"}}'), "--json").json
    assert score["fields"] == pytest.approx({"to.city": 1, "n": 2 / 3, "note": 0})
    assert (score["exact_match"], score["json_match"], score["valid_json"]) == (0, pytest.approx(1 / 3), 1)
    assert ["n", "66.7%"] in [line.split() for line in gabctl(*run, "m.safetensors").text.splitlines()]
    broken = gabctl(*run, saying('{"n":2', "n.safetensors"), "--match", "json", "--json").json
    assert (broken["valid_json"], broken["fields"]["n"]) == (0, 0)


def test_questions_that_were_trained_on_are_counted(gabctl):
    trained = [{"question": f"Question {number}?", "answer": "yes"} for number in (0, 2, 30)]
    write_lines(Path("train.jsonl"), trained)
    write_lines(Path("val.jsonl"), [{"question": "Question 1?", "answer": "yes"}])
    shard = "shard", "train.jsonl", "--chat", "-v", saying("yes"), "-o", "data"
    gabctl(*shard, "--val", "val.jsonl")
    gabctl("finetune", "finetune", "--from", "m.safetensors", "--data", "data", "-o", "run", "--set", "train.steps=1")
    run = *expecting("yes", "no", "yes", "yes"), "--json", "-m"
    score = gabctl(*run, "run").json
    assert (score["seen_in_training"], score["exact_match"], score["unseen_match"]) == (2, 0.75, 0.5)
    assert gabctl(*run, "m.safetensors").json["seen_in_training"] is None
    gabctl(*shard, "--val-fraction", 0, "--force")
    changed = gabctl(*run, "run")
    assert changed.json["seen_in_training"] is None and "has changed" in changed.stderr


def test_what_questions_share_is_read_once_and_changes_no_answer(tmp_path):
    model = load_model(models.chaotic(tmp_path / "m.safetensors", 512))
    chats = [Chat([Message("user", f"{prose(60, number % 3)} {number}?")]) for number in range(24)]
    prompts = [model.vocabulary.template.prompt(chat) for chat in chats]
    fed, extend = [], model.transformer.extend
    model.transformer.extend = lambda caches, ids, *more, **named: (
        fed.append(ids.size) or extend(caches, ids, *more, **named)
    )
    questions = [Question(chat, Message("assistant", "")) for chat in chats]
    answers = answer_all(
        Engine(model.transformer, model.vocabulary, 2), questions, Settings(temperature=0, max_tokens=3)
    )
    wanted = [model.vocabulary.decode(models.uncached(model, prompt, 3)) for prompt in prompts]
    assert [answer.text for answer in answers] == [text.decode(errors="replace").strip() for text in wanted]
    assert sum(fed) < sum(map(len, prompts)) / 4


def test_an_empty_trace_in_the_expected_reply_is_none(gabctl, tmp_path):
    chains = [["<|assistant|>", b"No.", "<|end|>"], ["<think>", b"Hm.", "</think>", b"Yes.", "<|end|>"]]
    replies = [{"content": "No.", "reasoning_content": ""}, {"content": "<think>\n\n</think>No."}]
    chats = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant"} | reply]} for reply in replies]
    model = models.scripted(tmp_path / "m.safetensors", chains)
    assert gabctl("eval", "--answers", write_lines(Path("q.jsonl"), chats), "-m", model, "--json").json["correct"] == 2


def test_questions_are_asked_on_the_date_that_training_used(gabctl, tmp_path):
    model = load_model(folder := models.open_model(tmp_path / "m", "dated"))
    prompt = model.vocabulary.template.prompt(Chat([Message("user", "Question 0?")]))
    assert b"01 January 2025" in model.vocabulary.decode(prompt)
    answer = model.vocabulary.decode(models.uncached(model, prompt, 12)).decode(errors="replace").strip()
    assert gabctl(*expecting("?"), "-m", folder, "--max-tokens", 12, "--json").json["misses"][0]["answer"] == answer
