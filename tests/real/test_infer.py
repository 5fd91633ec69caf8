"""A published model's replies: beside those of Transformers, under schemas, and with speculation."""

import pytest

from gabctl.formats import load_model
from gabctl.infer.engine import Engine
from gabctl.infer.one_shot import reply_to
from gabctl.infer.question_files import chat_of
from gabctl.infer.settings import Settings
from tests.infer.schemas import SCHEMAS, sample_and_validate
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


def test_sampled_replies_to_varied_schemas_validate(real_model):
    replies = sample_and_validate(load_model(real_model(MODEL)), len(SCHEMAS), Settings(seed=0, max_tokens=36))
    assert any(reply.finish == "stop" for reply in replies)


def test_speculation_leaves_a_copied_text_and_its_logprobs_as_they_were(real_model):
    model = load_model(real_model(MODEL))
    text = "The harbour town woke early that winter. Fishermen carried lanterns down the frozen steps, while the baker "
    text += "opened her shutters and set out the first loaves. By seven the ferry had left for the island."

    def copy(speculate):
        engine = Engine(model.transformer, model.vocabulary)
        settings = Settings(temperature=0, speculate=speculate, max_tokens=40)
        reply = reply_to(engine, chat_of(f"Repeat the following text exactly, word for word:\n\n{text}"), settings)
        reply.logprobs = 0
        return next(engine.finish_all([reply]))

    plain, drafted = copy(False), copy(True)
    assert (drafted.text, drafted.token_logprobs) == (plain.text, plain.token_logprobs)
    assert drafted.accepted > 5
