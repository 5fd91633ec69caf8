"""Shards made with a real model's tokenizer hold the ids that Transformers gives."""

import inspect
import random
from pathlib import Path

import pytest

from gabctl.data import open_shards, seen_questions
from tests.data.corpora import json_lines, prose, write_documents

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"


def reference(folder):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.mark.parametrize("name", MODELS)
def test_long_documents_keep_their_ids(gabctl, real_model, name):
    folder, documents = real_model(name), [inspect.getsource(random) * 3, prose(0, 20_000), "Short."]
    gabctl("shard", write_documents("a.jsonl", documents), "-v", folder, "-o", "out", "--val-fraction", 0)
    made, tokenizer = open_shards("out"), reference(folder)
    end = tokenizer.convert_tokens_to_ids("<|endoftext|>" if "Smol" in name else "<|end_of_text|>")
    assert len(made.train) > 30
    assert made.train.read(0, 10**7).tolist() == [id for text in documents for id in (*tokenizer.encode(text), end)]


@pytest.mark.parametrize("name", MODELS)
def test_conversations_are_in_the_models_template(gabctl, real_model, name):
    contents = {"system": "Be brief.", "user": "What is 20 + 22?\x04", "assistant": "It is 42."}
    messages = [{"role": role, "content": content} for role, content in contents.items()]
    Path("a.jsonl").write_text(json_lines([{"messages": messages}]))
    result = gabctl("shard", "a.jsonl", "--chat", "-v", real_model(name), "-o", "out", "--val-fraction", 0, "--json")
    made, tokenizer = open_shards("out"), reference(real_model(name))
    ((ids, scored),) = made.train
    assert ids.tolist() == tokenizer.apply_chat_template(messages, return_dict=False)
    assert tokenizer.decode(ids[scored]) == "It is 42." + tokenizer.eos_token
    assert result.json.get("lacking_characters") == (1 if "Smol" in name else None)
    assert seen_questions(made, [contents["user"], "22?"]) == [True, False]
