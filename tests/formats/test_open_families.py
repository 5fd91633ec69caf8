"""Tiny random models of each open family, saved by Transformers and held to its numbers."""

import copy
import json
import re
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from gabctl import formats, ops
from gabctl.mapped import map_behind
from gabctl.model import FAMILIES, Batch, Transformer, family_of, initial_weights, preset
from tests.formats.helpers import DENSE, WIKIGPT, assert_same_weights, fake_run
from tests.tokenizer.open_models import write_tokenizer

torch = pytest.importorskip("torch", reason="needs the parity extra")
transformers = pytest.importorskip("transformers", reason="needs the parity extra")

TOLERANCE = {"atol": 1e-4, "rtol": 0}
SHAPE = {"vocab_size": 448, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
QWEN3_MOE = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "head_dim": 12}
CASES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 12, "tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3_moe unnormalised": ("qwen3_moe", QWEN3_MOE),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "granite": ("granite", GRANITE),
    "granitemoe": (
        "granitemoe",
        GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 3, "tie_word_embeddings": True},
    ),
}
IDS = np.random.default_rng(0).integers(0, 400, 40).tolist()
TEXT = "The river ran  past 1234 houses, and into the sea.\n"


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    (folder / "generation_config.json").unlink()
    write_tokenizer(folder, "dated")
    return folder


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    """Gains and biases are random too, so that none can be dropped unnoticed."""
    family, options = CASES[request.param]
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(SHAPE | options), eos_token_id=None)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    return model, save(model, tmp_path_factory.mktemp(family))


def their_logits(model):
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0].numpy()


def our_logits(path, dtype=None):
    return np.array(formats.load_model(path, dtype).transformer.logits(IDS))


def load_export(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=False, output_loading_info=True
    )
    assert not any(report.values())
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False), model


def test_logits_match_with_and_without_the_cache(case, backend):
    model, folder = case
    ours, expected = formats.load_model(folder).transformer, their_logits(model)
    assert family_of(ours.config) == model.config.model_type
    np.testing.assert_allclose(np.array(ours.logits(IDS)), expected, **TOLERANCE)
    cache = ours.new_cache()
    ours.extend([cache], mx.array(IDS[:-3]), [len(IDS) - 3])
    decoded = [np.array(ours.extend([cache], mx.array([id]), [1]))[0] for id in IDS[-3:]]
    np.testing.assert_allclose(decoded, expected[-3:], **TOLERANCE)


def test_gradients_match(case, backend, tmp_path):
    model, stored = copy.deepcopy(case[0]), formats.read_model(case[1])
    loss = model(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss
    loss.backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    expected = formats.read_model(save(model, tmp_path)).weights
    batch = Batch(mx.array([IDS[:-1]]), mx.array([IDS[1:]]))

    def objective(weights):
        scale, seed = mx.array(1 / batch.ids.size), mx.array(0, mx.uint32)
        ours = Transformer(stored.config, weights).training_losses(batch, scale, 0, seed).cross_entropy
        return ours, {"loss": ours}

    weights = {name: ops.own(ops.to_float32(weight)) for name, weight in stored.weights.items()}
    mx.disable_compile()  # it would call a C++ compiler for every shape
    try:
        report, gradients = ops.accumulator(objective)(
            weights, {name: ops.own(np.zeros(w.shape, "f4")) for name, w in weights.items()}
        )
    finally:
        mx.enable_compile()
    assert report["loss"].item() == pytest.approx(loss.item(), abs=1e-4)
    for name, gradient in gradients.items():
        theirs = ops.to_float32(expected[name])
        largest = np.abs(theirs).max()
        assert largest > 0
        np.testing.assert_allclose(np.array(gradient), theirs, atol=1e-4 * min(largest, 1), rtol=0, err_msg=name)


@pytest.mark.parametrize("options", [{}, {"save_original_format": False}, {"max_shard_size": "40KB"}], ids=str)
def test_each_layout_is_read_in_place(case, tmp_path, options):
    model, folder = case
    stored = formats.read_model(save(model, tmp_path, **options))
    assert_same_weights(stored, formats.read_model(folder))
    for weight in stored.weights.values():
        assert all(map_behind(part) is not None for part in (weight if isinstance(weight, tuple) else [weight]))


def test_the_older_spelling_of_a_config_reads_the_same(case, tmp_path):
    fields = json.loads((case[1] / "config.json").read_text())
    rope = fields.pop("rope_parameters")
    fields |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope if "factor" in rope else None}
    if fields["model_type"] == "qwen3_moe":
        fields["num_experts"] = fields.pop("num_local_experts", 6)
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert formats.read_config(tmp_path / "config.json") == formats.read_config(case[1] / "config.json")


def test_keys_that_are_left_out_take_transformers_defaults(case, tmp_path):
    sizes = SHAPE | {"hidden_size": 128, "num_attention_heads": 32, "num_experts": 8, "moe_intermediate_size": 8}
    del sizes["num_key_value_heads"]
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": case[0].config.model_type}))
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path / "filled")
    assert formats.read_config(tmp_path / "config.json") == formats.read_config(tmp_path / "filled/config.json")


def test_an_export_loads_as_itself_and_comes_back(case, gabctl):
    model, folder = case
    gabctl("convert", folder, "alone.safetensors")
    gabctl("convert", "alone.safetensors", "export", "--to", "transformers")
    tokenizer, exported = load_export("export")
    assert type(exported) is type(model) and not list(Path("export").glob("*.py"))
    np.testing.assert_array_equal(their_logits(exported), their_logits(model))
    assert tokenizer(TEXT).input_ids == transformers.AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    published, ours = (formats.read_tensors(Path(place, "model.safetensors"))[0] for place in (folder, "export"))
    assert ours.keys() == published.keys()
    assert_same_weights(formats.read_model("export"), formats.read_model(folder))
    assert gabctl("convert", "alone.safetensors", "export", "--to", "transformers", "--json").json["written"] is False


def test_a_quantised_file_stands_alone(case, gabctl, tmp_path):
    folder = shutil.copytree(case[1], tmp_path / "model")
    sampling = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    generation = {"do_sample": True, "eos_token_id": [7, 9], **sampling}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    gabctl("convert", folder, "q8.safetensors", "--dtype", "q8")
    before, expected = formats.load_model(folder), our_logits(folder, "q8")
    shutil.rmtree(folder)
    after = formats.load_model("q8.safetensors")
    np.testing.assert_array_equal(our_logits("q8.safetensors"), expected)
    assert (after.sampling, after.vocabulary.to_json()) == (sampling, before.vocabulary.to_json())
    assert after.vocabulary.stop_ids >= {7, 9}
    assert gabctl("inspect", "q8.safetensors", "--json").json["family"] == case[0].config.model_type


@pytest.mark.parametrize("case", ["llama"], indirect=True)
def test_the_card_credits_the_base_model_and_runs(case, gabctl, tmp_path):
    from huggingface_hub import ModelCard

    folder = shutil.copytree(case[1], tmp_path / "cache/models--some-owner--Tiny-1.5/snapshots/abc")
    (folder / "README.md").write_text("\ufeff---\r\nlanguage: en\r\nlicense: apache-2.0\r\n---\r\nlicense: mit\r\n")
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6, "eos_token_id": [7, 9]}')
    gabctl("convert", folder, "alone.safetensors")
    gabctl("convert", "alone.safetensors", "export", "--to", "transformers")
    card = ModelCard.load("export/README.md")
    assert (card.data.base_model, card.data.license) == ("some-owner/Tiny-1.5", "apache-2.0")
    assert "remote_code" not in card.text
    variables = {}
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], variables)
    generation = variables["model"].generation_config
    assert (generation.do_sample, generation.temperature) == (True, 0.6) and {7, 9} <= set(generation.eos_token_id)
    assert variables["output"].max() < len(variables["tokenizer"])


@pytest.mark.parametrize("source", [DENSE, WIKIGPT], ids=["byte pairs", "characters"])
@pytest.mark.parametrize("family", sorted({family for family, _ in CASES.values()}))
def test_a_recipes_model_with_gabctls_vocabulary_exports_as_its_family(gabctl, tmp_path, family, source):
    vocabulary, experts = formats.find_vocabulary(source), 4 if FAMILIES[family].mixture else 0
    config = preset(family, vocab=400, dim=32, layers=1, heads=4, kv_heads=2, hidden=24, context=64, experts=experts)
    weights = {name: np.array(weight) for name, weight in initial_weights(config, seed=0).items()}
    run = fake_run(tmp_path / "run", recipe=f'[model]\nfamily = "{family}"\n')
    formats.write_safetensors(run / "model.safetensors", formats.StoredModel(config, weights, vocabulary))
    gabctl("convert", run, "export", "--to", "transformers")
    tokenizer, exported = load_export("export")
    assert exported.config.model_type == family
    np.testing.assert_allclose(their_logits(exported), our_logits(run), **TOLERANCE)
    trusting = transformers.AutoTokenizer.from_pretrained("export", trust_remote_code=True)
    assert tokenizer(TEXT).input_ids == trusting(TEXT).input_ids == vocabulary.encode(TEXT).tolist()


@pytest.mark.parametrize("rank", [0, 4], ids=["all weights", "LoRA"])
@pytest.mark.parametrize("case", ["granitemoe"], indirect=True)
def test_a_fine_tuned_model_stands_alone_and_exports_with_its_credit(case, gabctl, tmp_path, rank):
    base = shutil.copytree(case[1], tmp_path / "tiny-base")
    (base / "README.md").write_text("---\nlicense: mit\n---\n")
    (base / "generation_config.json").write_text('{"do_sample": false}')
    pairs = ({"question": f"What is {number}?", "answer": "A number."} for number in range(40))
    gabctl("shard", "-", "--chat", "-v", base, "-o", "data", stdin="\n".join(map(json.dumps, pairs)))
    settings = "--set", "train.steps=2", "--set", f"lora.rank={rank}"
    gabctl("finetune", "finetune", "--from", base, "--data", "data", "-o", "run", *settings)
    shutil.rmtree(base)
    gabctl("convert", "run", "export", "--to", "transformers")
    (tokenizer, exported), ours = load_export("export"), formats.load_model("run")
    assert type(exported) is type(case[0]) and np.abs(their_logits(exported) - their_logits(case[0])).max() > 1e-4
    np.testing.assert_allclose(their_logits(exported), our_logits("run"), **TOLERANCE)
    assert tokenizer.chat_template == ours.vocabulary.template.jinja
    assert (ours.sampling, ours.tuned_to_chat) == ({"temperature": 0}, True)
    assert "based on tiny-base. Its licence, mit," in Path("export/README.md").read_text()
