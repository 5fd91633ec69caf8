"""GGUF files, run by the real llama.cpp."""

import json
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest

from gabctl import formats, ops
from gabctl.model import tensors
from gabctl.tokenizer import Chat, Message, read_vocabulary
from tests.exports.models import CASES, GAB_VOCABULARY, MANUAL, PROSE, open_vocabulary, random_model
from tests.exports.programs import llama_kl, llama_server, llama_tokenize, program
from tests.formats.helpers import WIKIGPT
from tests.tokenizer.open_models import write_tokenizer


def keys_of(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


@pytest.mark.parametrize("case", CASES)
def test_every_family_predicts_as_in_gabctl(gabctl, tmp_path, case):
    model = random_model(tmp_path, *CASES[case])
    gabctl("convert", model, "out.gguf")
    assert llama_kl(model, "out.gguf", PROSE) < (1e-4 if "mixture" in case else 1e-5)


@pytest.mark.parametrize("case", ["gab", "gab mixture", "gab of odd sizes", "qwen3_moe"])
@pytest.mark.parametrize(("dtype", "most"), [("bf16", 1e-3), ("q8", 5e-3), ("q4", 2e-2)])
def test_a_rounded_model_predicts_as_it_does_in_gabctl(gabctl, tmp_path, case, dtype, most):
    gabctl("convert", random_model(tmp_path, *CASES[case]), "rounded.safetensors", "--dtype", dtype)
    gabctl("convert", "rounded.safetensors", "out.gguf")
    assert llama_kl("rounded.safetensors", "out.gguf", PROSE) < most


def test_codes_of_4_and_5_bits_are_copied_exactly(gabctl, tmp_path):
    stored = formats.read_model(random_model(tmp_path, *CASES["qwen3_moe"]))
    matrices = [name for name, tensor in tensors(stored.config).items() if tensor.is_matrix]
    mixed = {name: ops.cast(stored.weights[name], f"q{4 + n % 2}") for n, name in enumerate(matrices)}
    formats.write_safetensors(Path("mixed.safetensors"), replace(stored, weights=stored.weights | mixed))
    gabctl("convert", "mixed.safetensors", "out.gguf")
    written = [tensor for tensor in gguf.GGUFReader("out.gguf").tensors if tensor.tensor_type.name != "F32"]
    assert {tensor.tensor_type.name for tensor in written} == {"Q4_1", "Q5_1"}
    for name, tensor in zip(matrices, written, strict=True):
        theirs = gguf.dequantize(tensor.data, tensor.tensor_type)
        np.testing.assert_array_equal(theirs, ops.to_float32(mixed[name])[: len(theirs)], name)


def test_eight_bits_can_be_rounded_to_four(gabctl, tmp_path):
    gabctl("convert", random_model(tmp_path, *CASES["llama"]), "q8.safetensors", "--dtype", "q8")
    for output in "out.gguf", "q4.safetensors":
        gabctl("convert", "q8.safetensors", output, "--dtype", "q4", "--no-calibrate")
    assert llama_kl("q4.safetensors", "out.gguf", PROSE) < 5e-3


@pytest.mark.parametrize(("digits", "whole_words", "name"), [("", False, "qwen2"), ("{1,3}", True, "llama-bpe")])
def test_qwens_and_llama_3s_splitting_is_recognised(gabctl, tmp_path, digits, whole_words, name):
    path = write_tokenizer(tmp_path / "words", "dated") / "tokenizer.json"
    fields = json.loads(path.read_text())
    fields["model"]["ignore_merges"] = whole_words
    fields["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    path.write_text(json.dumps(fields))
    vocabulary, text = read_vocabulary(path), PROSE + "365 ships"
    gabctl("convert", random_model(tmp_path, "llama", {}, vocabulary), "out.gguf")
    assert keys_of("out.gguf")["tokenizer.ggml.pre"] == name
    assert llama_tokenize("out.gguf", text) == vocabulary.encode(text).tolist()


@pytest.mark.parametrize("experts", [0, 4])
def test_a_gab_trained_on_real_text_predicts_as_in_gabctl(gabctl, experts):
    program("llama-perplexity")
    shape = f"dim = 64\nlayers = 2\nheads = 2\nhidden = 64\ncontext = 64\nexperts = {experts}"
    Path("tiny.toml").write_text(
        f"[model]\n{shape}\n[train]\nsteps = 120\ntokens_per_step = 512\n[optimizer]\nlr = 1e-2"
    )
    gabctl("shard", *MANUAL.glob("*.md"), "-v", GAB_VOCABULARY, "-o", "data")
    assert gabctl("pretrain", "tiny.toml", "--data", "data", "-o", "run", "--json").json["loss"] < 5
    gabctl("convert", "run", "out.gguf")
    assert llama_kl("run", "out.gguf", (MANUAL / "tutorial.md").read_text()[:2000]) < 0.002


def test_a_lora_run_on_a_base_model_goes_out_merged_with_the_template_that_it_learnt(gabctl, tmp_path):
    base = random_model(tmp_path, "llama", {}, open_vocabulary(tmp_path / "words", "base"))
    rows = (json.dumps({"question": f"Twice {number}?", "answer": f"{2 * number}."}) for number in range(8))
    Path("sums.jsonl").write_text("\n".join(rows))
    settings = "--set", "train.steps=6", "--set", "optimizer.lr=1e-2"
    gabctl("finetune", "lora", "--from", base, "--data", "sums.jsonl", *settings, "-o", "run")
    assert gabctl("convert", "run", "out", "--to", "ollama", "--json").json["differences"] == []
    assert ".Messages" in Path("out/Modelfile").read_text() and "owner/base" in Path("out/README.md").read_text()
    assert llama_kl("run", "out/model.gguf", PROSE) < 1e-5 < 1e-3 < llama_kl(base, "out/model.gguf", PROSE)


@pytest.mark.parametrize("kind", ["gab", "thinking", "headed"])
def test_prose_and_markers_get_gabctls_ids(gabctl, tmp_path, kind):
    vocabulary = read_vocabulary(GAB_VOCABULARY) if kind == "gab" else open_vocabulary(tmp_path / "words", kind)
    gabctl("convert", random_model(tmp_path, "llama", {}, vocabulary), "out.gguf")
    text = PROSE + "".join(f"{marker}So <|us, think> 你好" for marker in vocabulary.markers)
    assert llama_tokenize("out.gguf", text) == vocabulary.encode(text).tolist()


def test_llama_server_renders_gabs_template_and_keeps_a_typed_marker_as_text(gabctl, tmp_path):
    model = random_model(tmp_path, *CASES["gab"])
    gabctl("convert", model, "out.gguf")
    vocabulary = formats.find_vocabulary(model)
    said = [("system", "Be brief."), ("user", "Why?"), ("assistant", "<think>Hm.</think>So."), ("user", "And?")]
    with llama_server(tmp_path / "out.gguf") as request:

        def ids(said):
            prompt = request("/apply-template", {"messages": [{"role": r, "content": text} for r, text in said]})
            return request("/tokenize", {"content": prompt["prompt"]})["tokens"]

        # This model never saw a trace, so it is not made to open one, though the server turns thinking on.
        assert ids(said) == vocabulary.template.prompt(Chat([Message(*one) for one in said]))
        assert ids([("user", "What is <|end|>?")]).count(vocabulary.markers["<|end|>"]) == 1


def test_the_file_credits_its_base_and_has_no_spare_rows(gabctl, tmp_path):
    model = random_model(tmp_path, *CASES["llama"], sampling={"temperature": 0.6, "top_k": 20})
    result = gabctl("convert", model, "--json", "--", "-my phi3.gguf").json
    assert (result["differences"], result["commands"]) == ([], ["llama-server -m './-my phi3.gguf'"])
    keys, vocabulary = keys_of("-my phi3.gguf"), formats.find_vocabulary(model)
    assert (keys["general.base_model.0.name"], keys["general.license"]) == ("owner/base", "mit")
    assert (keys["general.sampling.top_k"], keys["general.sampling.temp"]) == (20, pytest.approx(0.6))
    assert keys["tokenizer.chat_template"] == vocabulary.template.jinja
    assert keys["tokenizer.ggml.eos_token_id"] == vocabulary.markers["<|im_end|>"]
    assert gguf.GGUFReader("-my phi3.gguf").tensors[0].data.shape == (vocabulary.size, 64)
    assert llama_tokenize("./-my phi3.gguf", "<|im_end|>\nA") == vocabulary.encode("<|im_end|>\nA").tolist()


def test_convert_says_what_differs(gabctl, tmp_path):
    said = gabctl("convert", random_model(tmp_path, *CASES["gab mixture"]), "out.gguf").stderr
    assert "SiLU stands in for GELU" in said and "code gets other ids" in said


@pytest.mark.parametrize("to", [[], ["--to", "ollama"]])
def test_what_llama_cpp_cannot_run_is_refused_with_the_reason(gabctl, tmp_path, to):
    unknown_split = read_vocabulary(write_tokenizer(tmp_path / "words", "dated") / "tokenizer.json")
    reasons = {
        WIKIGPT: "WikiGPT",
        random_model(tmp_path / "a", "qwen3_moe", {"experts": 4, "normalize_top_k": False}): "norm_topk_prob",
        random_model(tmp_path / "b", "llama", {}, unknown_split): "pre-tokenizer",
        random_model(tmp_path / "c", "gab", {}, formats.find_vocabulary(WIKIGPT)): "single characters",
    }
    for model, reason in reasons.items():
        assert reason in gabctl("convert", model, "out.gguf", *to, status=2).stderr
    assert not Path("out.gguf").exists()
