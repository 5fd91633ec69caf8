"""Greedy replies of a published model, beside those of Transformers."""

import pytest

from tests.infer.test_generate import lines
from tests.serve.conftest import serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "And of Italy?", "Translate “thank you” into its language. 🙂"]
LIMIT = 24


def transformers_replies(folder, system):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    messages = [{"role": "system", "content": system}] if system else []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, do_sample=False, max_new_tokens=LIMIT)[0, prompt["input_ids"].shape[1] :]
        messages.append({"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)})
    return messages


@pytest.mark.parametrize("system", ["", "Answer in a few words."])
def test_chat_and_serve_give_the_replies_of_transformers_over_several_turns(gabctl, real_model, system):
    folder = real_model(MODEL)
    messages = transformers_replies(folder, system)
    expected = [message["content"] for message in messages if message["role"] == "assistant"]
    flags = "--dtype", "f32", "--temperature", 0, "--max-tokens", LIMIT
    turns = lines(gabctl("chat", "-m", folder, "--system", system, *flags, "--json", stdin="\n".join(QUESTIONS)))
    assert [turn["text"] for turn in turns] == expected
    assert "Paris" in expected[0] and turns[0]["finish_reason"] == "stop"
    with serving(folder, *flags) as server:
        assert server.chat(messages[:-1]).choices[0].message.content == expected[-1]
