"""Exports, loaded by a real Transformers as their model card says."""

import json
import random
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gabctl import formats
from gabctl.cli import app
from gabctl.formats.transformers.tokenizer import tokenizer_config, tokenizer_json
from gabctl.tokenizer import BytePairs, Chat, Message, read_vocabulary
from tests.conftest import FIXTURES
from tests.formats.helpers import DENSE, FAMILIES, MOE, WIKIGPT, assert_gives_the_logits_of, expected, fake_run

torch = pytest.importorskip("torch", reason="needs the parity extra")
transformers = pytest.importorskip("transformers", reason="needs the parity extra")

SHAKESPEARE = read_vocabulary(FIXTURES / "shakespeare-1000.vocab.json")
FRAGMENTS = st.sampled_from(
    [*SHAKESPEARE.reserved, "<|", "|>", " ", "    ", "\r\n", "\v", "the", "12", "!!", "😀", "\ufdd0"]
)
TEXTS = st.lists(FRAGMENTS | st.text(max_size=4), max_size=12).map("".join)


def load(folder, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    return tokenizer, transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)


def tokenizer_of(vocabulary, folder):
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer_json(vocabulary)))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config(vocabulary, 10**9)))
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module", params=FAMILIES, ids=lambda folder: folder.name)
def export(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    assert app.run(["convert", str(request.param), str(folder), "--to", "transformers"]) == 0
    return request.param, *load(folder)


@pytest.fixture(scope="module")
def shakespeare(tmp_path_factory):
    return tokenizer_of(SHAKESPEARE, tmp_path_factory.mktemp("tokenizer"))


def test_ids_and_logits_are_gabctls(export):
    source, tokenizer, model = export
    inputs = tokenizer(expected(source)["text"], return_tensors="pt")
    assert tokenizer.is_fast and inputs.input_ids.tolist() == [expected(source)["ids"]]
    ours = np.array(formats.load_model(source).transformer.logits(expected(source)["ids"]))
    with torch.no_grad():
        np.testing.assert_allclose(model(**inputs).logits[0].numpy(), ours, atol=1e-4, rtol=0)


@pytest.mark.parametrize("use_cache", [True, False])
def test_greedy_text_is_gabctls_alone_and_in_a_padded_batch(export, gabctl, use_cache):
    source, tokenizer, model = export
    prompts = [expected(source)["text"], "The delta"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    batch = model.generate(**inputs, max_new_tokens=16, use_cache=use_cache)[:, inputs.input_ids.shape[1] :]
    alone = model.generate(**tokenizer(prompts[0], return_tensors="pt"), max_new_tokens=16, use_cache=use_cache)
    assert alone[0, -16:].tolist() == expected(source)["greedy"]
    for prompt, ids in zip(prompts, batch.tolist(), strict=True):
        ours = gabctl("generate", prompt, "-m", source, "--temperature", 0, "--max-tokens", 16, "--json").json
        assert (ids, tokenizer.decode(ids)) == (ours["token_ids"], ours["text"])


def test_router_logits_are_returned_if_asked_for(export):
    source, _, model = export
    ids = torch.tensor([expected(source)["ids"]])
    plain, asked = model(ids, labels=ids), model(ids, labels=ids, output_router_logits=True)
    assert plain.router_logits is None and plain.aux_loss is None and torch.equal(plain.logits, asked.logits)
    if source != MOE:
        assert asked.router_logits is None
        return
    seen = []
    with model.model.layers[-1].post_attention_layernorm.register_forward_hook(lambda *given: seen.append(given[2])):
        inner = model.model(ids, output_router_logits=True)
    assert len(asked.router_logits) == len(inner.router_logits) == model.config.num_hidden_layers
    torch.testing.assert_close(asked.router_logits[-1], model.model.layers[-1].mlp.router(seen[0][0]))
    torch.testing.assert_close(asked.loss, plain.loss + asked.aux_loss)


def test_a_model_that_transformers_saved_again_comes_back(export, tmp_path):
    source, _, model = export
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    (tmp_path / "vocab.json").write_bytes((source / "vocab.json").read_bytes())
    assert formats.find_model(tmp_path).name == "model.safetensors.index.json"
    assert_gives_the_logits_of(tmp_path, source)


def test_the_tokenizer_cases(shakespeare):
    for case in json.loads((FIXTURES / "tokenizer-cases.json").read_text("utf-8")):
        assert shakespeare.encode(case["text"]) == case["ids"]
        assert shakespeare.decode(case["ids"]) == case["text"]


def test_every_character_splits_as_in_gabctl(shakespeare):
    characters = [chr(point) for point in [*range(0xD800), *range(0xE000, 0x10000), *range(0x10000, 0x110000, 257)]]
    generator = random.Random(0)
    text = "".join(character + generator.choice(["", "", "a", " ", "1", "!"]) for character in characters)
    pieces = shakespeare.backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:stop].encode() for _, (start, stop) in pieces] == SHAKESPEARE.pieces(text.encode())
    assert shakespeare.encode(text) == SHAKESPEARE.encode(text).tolist()


@settings(max_examples=300)
@given(TEXTS)
def test_generated_text_gets_gabctls_ids(shakespeare, text):
    assert shakespeare.encode(text) == SHAKESPEARE.encode(text).tolist()
    assert shakespeare.decode(shakespeare.encode(text)) == text


def test_odd_markers_and_tokens_with_equal_bytes(tmp_path):
    a, b, c, x, bang = b"abcx!"
    pairs = [(x, bang), (0xC3, 0xA9), (bang, 257), (b, c), (a, b), (260, c), (a, 259), (b, c), (261, a), (262, b)]
    vocabulary = BytePairs(["x!", "!é"], pairs)
    tokenizer, generator = tokenizer_of(vocabulary, tmp_path), random.Random(0)
    for _ in range(500):
        text = "".join(generator.choices(["a", "b", "c", "abc", "x", "!", "é", " "], k=8))
        assert tokenizer.encode(text) == vocabulary.encode(text).tolist()
    assert tokenizer.decode(range(256, 266)) == vocabulary.decode(range(256, 266)).decode()


def test_wikigpt_reads_an_unknown_character_as_a_newline_and_drops_none(gabctl):
    vocabulary = read_vocabulary(WIKIGPT / "vocab.json")
    gabctl("convert", WIKIGPT, "export", "--to", "transformers")
    tokenizer, text = load("export")[0], "é – 中文😀e\u0301\n\n <|end|>"
    assert tokenizer.encode(text) == vocabulary.encode(text).tolist()
    assert tokenizer.decode(range(33), skip_special_tokens=True) == vocabulary.decode(range(33)).decode()


@settings(max_examples=200)
@given(
    st.lists(
        st.builds(Message, st.sampled_from(["system", "user", "assistant"]), TEXTS)
        | st.builds(Message, st.just("assistant"), st.builds("<think>{}</think>{}".format, TEXTS, TEXTS))
        | st.builds(Message, st.just("assistant"), TEXTS, TEXTS.filter(bool)),
        min_size=1,
        max_size=4,
    ),
    st.booleans(),
)
def test_the_chat_template_is_gabctls_and_keeps_typed_markers_as_text(shakespeare, messages, think):
    ids, scored = SHAKESPEARE.template.encode(Chat(messages))
    opening = SHAKESPEARE.template.prompt(Chat([]), think)
    result = shakespeare.apply_chat_template(
        [{"role": message.role, "content": message.content, "thinking": message.thinking} for message in messages],
        add_generation_prompt=True,
        enable_thinking=think,
        return_assistant_tokens_mask=True,
    )
    assert result["input_ids"] == ids.tolist() + opening
    assert result["assistant_masks"] == scored.tolist() + [0] * len(opening)


def test_ids_that_the_vocabulary_lacks_are_never_generated(gabctl):
    stored = formats.read_model(DENSE)
    small = BytePairs(stored.vocabulary.reserved, stored.vocabulary.pairs[:49])
    formats.write_safetensors(Path("small.safetensors"), replace(stored, vocabulary=small))
    gabctl("convert", "small.safetensors", "export", "--to", "transformers", "--dtype", "bf16")
    _, model = load("export")
    assert model.dtype == torch.bfloat16 and expected(DENSE)["greedy"][0] >= small.size
    assert model.generate(torch.tensor([expected(DENSE)["ids"]]), max_new_tokens=16)[0, -16:].max() < small.size


@pytest.mark.parametrize("source", [MOE, WIKIGPT], ids=lambda folder: folder.name)
def test_the_model_card_runs_and_has_the_recipe_and_scores_without_private_paths(gabctl, tmp_path, source):
    from huggingface_hub import ModelCard

    run = fake_run(tmp_path / "run", final=source)
    (run / "metrics.jsonl").write_text('{"step": 600, "tokens": 1200, "val_loss": 1.25}\n')
    gabctl("convert", run, "shared.safetensors")
    gabctl("convert", "shared.safetensors", "export", "--to", "transformers")
    card = ModelCard.load("export/README.md")
    assert card.data.library_name == "transformers"
    assert '[data]\npath = "pretrain"' in card.text and "| 1.2500 |" in card.text
    assert not any(b"someone" in path.read_bytes() for path in Path("export").iterdir())

    variables = {}
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], variables)
    assert variables["output"].shape[1] > variables["inputs"]["input_ids"].shape[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_views_in_a_torch_file_are_read_as_torch_reads_them(tmp_path, dtype):
    from gabctl import ops
    from gabctl.formats.pytorch import read_torch_zip

    whole = torch.arange(24).reshape(4, 6).to(dtype)
    state = {"turned": whole.T, "sliced": whole[1:, 2::2], "freqs_cis": torch.ones(3, dtype=torch.complex64)}
    torch.save(state, tmp_path / "state.bin")
    arrays = read_torch_zip(tmp_path / "state.bin")
    for name in "turned", "sliced":
        np.testing.assert_array_equal(ops.to_float32(arrays[name]), state[name].float().numpy())
