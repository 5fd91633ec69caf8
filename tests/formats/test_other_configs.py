"""Configs that are not as gabctl writes them: refused by name, or read for what they mean."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gabctl import formats
from gabctl.formats.flat import flat_size
from gabctl.model import GAB_1B
from tests.formats.helpers import (
    DENSE,
    LLAMA,
    MOE,
    WIKIGPT,
    assert_gives_the_logits_of,
    described,
    open_folder,
    published,
    published_arrays,
)

YARN = {"type": "yarn", "factor": 4.0}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_scaling": YARN}, 'rope_scaling to the type "yarn"'),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, 'rope_parameters to the type "linear"'),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "rope_parameters"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 16}, "sliding_window"),
        ({"model_type": "qwen3", "layer_types": ["sliding_attention"]}, "layer_types"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 2}, "decoder_sparse_step"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": "granitemoeshared"}, '"granitemoeshared" model'),
        ({"tie_word_embeddings": False}, "Missing: lm_head.weight"),
        ({"intermediate_size": 48}, "but the config needs"),
    ],
)
def test_what_would_change_the_maths_is_refused_by_name(gabctl, tmp_path, change, named):
    assert named in gabctl("generate", "-m", open_folder(tmp_path / "model", **change), status=2).stderr


@pytest.mark.parametrize(
    "change",
    [
        {"sliding_window": None, "rope_scaling": None, "layer_types": ["full_attention"], "hidden_act": "silu"},
        {"sliding_window": 64},
        {"sliding_window": 16, "use_sliding_window": False},
        {"attention_dropout": 0.1, "pretraining_tp": 2, "torch_dtype": "bfloat16"},
    ],
)
def test_keys_that_leave_the_maths_alone_are_no_obstacle(tmp_path, change):
    assert formats.read_model(open_folder(tmp_path, **change)).config == LLAMA


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_a_tied_matrix_may_be_stored_as_the_output(tmp_path, keep_embedding):
    arrays, _ = formats.read_tensors(open_folder(tmp_path) / "model.safetensors")
    embedding = arrays["lm_head.weight"] = arrays["model.embed_tokens.weight"]
    if not keep_embedding:
        del arrays["model.embed_tokens.weight"]
    formats.write_tensors(tmp_path / "model.safetensors", arrays)
    np.testing.assert_array_equal(formats.read_model(tmp_path).weights["model.embed_tokens.weight"], embedding)


@pytest.mark.parametrize(
    ("given", "sampling"),
    [
        ({"bos_token_id": 1}, {}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"do_sample": True, "temperature": 0.7, "min_p": None}, {"temperature": 0.7, "top_p": 1}),
        ({"top_k": -1, "repetition_penalty": 1.1}, {"top_k": 0, "repetition_penalty": 1.1}),
    ],
)
def test_sampling_defaults_come_from_the_generation_config(tmp_path, given, sampling):
    (open_folder(tmp_path) / "generation_config.json").write_text(json.dumps(given))
    assert formats.load_model(tmp_path).sampling == sampling


@pytest.mark.parametrize(
    ("name", "text"), [("chat_template.jinja", "{{ messages }}"), ("generation_config.json", '{"top_k": 3}')]
)
def test_another_template_or_other_sampling_is_not_mistaken_for_nothing_to_do(gabctl, tmp_path, name, text):
    gabctl("convert", open_folder(tmp_path / "model"), "out.safetensors")
    (tmp_path / "model" / name).write_text(text)
    assert "--force" in gabctl("convert", "model", "out.safetensors", status=2).stderr


def test_gpt2s_table_beside_a_tokenizer_is_not_taken_for_the_vocabulary(gabctl, tmp_path):
    folder = open_folder(tmp_path / "model")
    (folder / "vocab.json").write_text('{"a": 0, "merges": 1, "reserved": 2}')
    expected = formats.find_vocabulary(folder / "tokenizer.json").fingerprint
    result = gabctl("inspect", folder, "--json")
    assert result.json["vocabulary_fingerprint"] == formats.find_vocabulary(folder).fingerprint == expected
    assert not result.stderr


def test_only_a_model_that_needs_it_gets_the_newer_record(gabctl, tmp_path):
    for source, version in (DENSE, 1), (open_folder(tmp_path / "model"), 2):
        gabctl("convert", source, "out.safetensors", "--force")
        assert json.loads(formats.read_tensors(Path("out.safetensors"))[1]["gabctl"])["version"] == version


def test_gab_with_scaled_rope_is_refused(gabctl, tmp_path):
    assert "rope_scaling" in gabctl("inspect", published(tmp_path / "model", DENSE, rope_scaling=YARN), status=2).stderr


RESPELT = [
    {"intermediate_size": None, "moe_intermediate_size": 48},
    {"intermediate_size": 96, "moe_intermediate_size": 48},
    {"intermediate_size": 96, "expert_width": 48},
    {"intermediate_size": None, "num_experts": None, "moe_size": 48, "expert_count": 4},
    {"model_type": "gift_of_gab_moe"},
]


@pytest.mark.parametrize("change", RESPELT, ids=str)
def test_a_mixtures_sizes_come_from_its_weights_however_its_config_spells_them(tmp_path, change):
    folder = published(tmp_path, MOE, **change)
    assert_gives_the_logits_of(folder / "model.safetensors", MOE)
    assert_gives_the_logits_of(shutil.copy(MOE / "model.weights", folder), MOE)


@pytest.mark.parametrize("fields", [{"model_type": "gift_of_gab", "width": 768}, {"model_type": "other"}])
def test_the_flat_gab_1b_opens_beside_any_config(tmp_path, fields):
    with (tmp_path / "gab1b.weights").open("wb") as file:
        file.truncate(flat_size(GAB_1B))
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert formats.open_model_file(formats.find_model(tmp_path)).config == GAB_1B


def test_the_flat_file_stands_in_for_tensors_with_unknown_names_but_not_for_a_damaged_file(gabctl, tmp_path):
    arrays = {name.replace("router", "switch"): array for name, array in published_arrays(MOE).items()}
    folder = published(tmp_path / "model", MOE, arrays)
    shutil.copyfile(MOE / "model.weights", folder / "gab1b.weights")
    result = gabctl("inspect", folder, "--json")
    assert result.json["format"] == "flat" and "mlp.switch.weight" in result.stderr
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-1])
    assert "cut off" in gabctl("inspect", folder, status=2).stderr


@pytest.mark.parametrize("kind", ["gpt", "gpt2", "custom", "wiki_gpt"])
def test_wikigpt_is_known_by_its_tensors_whatever_its_model_type(tmp_path, kind):
    shutil.copy(WIKIGPT / "pytorch_model.bin", described(tmp_path, WIKIGPT, model_type=kind))
    assert_gives_the_logits_of(tmp_path, WIKIGPT)


def test_wikigpts_intermediate_size_comes_from_its_tensors(tmp_path):
    arrays = {
        name: np.array(array[:, :50] if "down_proj" in name else array[:50] if "mlp" in name else array)
        for name, array in published_arrays(WIKIGPT).items()
    }
    expected = replace(formats.read_model(WIKIGPT).config, hidden=50)
    assert formats.read_model(published(tmp_path, WIKIGPT, arrays)).config == expected
