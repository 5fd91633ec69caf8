"""The losses of `dpo` and `--teacher`, and their gradients, against TRL's on the same tiny model and batch."""

import mlx.core as mx
import numpy as np
import pytest

from gabctl import ops
from gabctl.data import Reading, read_pairs
from gabctl.data.batches.pairs import JoinedPairs, PairBlocks, reply_logprobs
from gabctl.formats import load_model, read_model
from gabctl.model import Batch, Transformer
from gabctl.train.objectives.distillation import Distillation
from gabctl.train.objectives.preference import Preference, pair_batches
from gabctl.train.parameters import trainable, zeros
from gabctl.train.recipe import load_recipe
from tests.tokenizer.open_models import write_tokenizer
from tests.train.conftest import write_records

torch = pytest.importorskip("torch", reason="needs the parity extra: pip install '.[parity]'")
trl = pytest.importorskip("trl", reason="needs the parity extra: pip install '.[parity]'")

from datasets import Dataset  # noqa: E402
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM  # noqa: E402
from trl.trainer.distillation_trainer import _chunked_divergence_loss  # noqa: E402

PAIRS = [
    {"prompt": "The keeper counted", "chosen": " ships before storms.", "rejected": " the world!"},
    {"prompt": "The keeper counted 365 storms", "chosen": " before.", "rejected": " before the ships think."},
    {"prompt": "The keeper is", "chosen": " 42.", "rejected": " the tool that makes 20 + 22"},
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two folders, with different weights and hidden sizes."""
    folders = [tmp_path_factory.mktemp("llama") for _ in range(2)]
    for seed, folder in enumerate(folders):
        torch.manual_seed(seed)
        shape = {"hidden_size": 32 + 16 * seed, "intermediate_size": 40, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        LlamaForCausalLM(LlamaConfig(vocab_size=390, initializer_range=0.15, **shape, **heads)).save_pretrained(folder)
        write_tokenizer(folder, "base")
    return folders


def assert_same(objective, batches, count, folder, their_model, their_loss):
    stored = read_model(folder)
    weights = {name: trainable(weight) for name, weight in stored.weights.items()}

    def own(weights, *arrays):
        model, batch = Transformer(stored.config, weights), type(batches[0])(*arrays)
        loss, _, _ = objective.loss(model, batch, mx.array(1 / count), mx.array(0, mx.uint32))
        return loss, {"loss": loss}

    add, gradients, loss = ops.accumulator(own), zeros({name: w.shape for name, w in weights.items()}), 0
    for batch in batches:
        report, gradients = add(weights, gradients, *batch)
        loss += report["loss"].item()
    their_loss.backward()
    assert loss == pytest.approx(their_loss.item(), abs=1e-5)
    for name, parameter in their_model.named_parameters():
        assert parameter.grad.abs().max() > 1e-3, name
        np.testing.assert_allclose(np.array(gradients[name]), parameter.grad, atol=1e-5, rtol=0, err_msg=name)


@pytest.mark.parametrize("sft_weight", [0.0, 0.3])
def test_dpo_equals_trls(models, tmp_path, backend, uncompiled, sft_weight):
    policy, reference = (LlamaForCausalLM.from_pretrained(folder) for folder in models)
    losses = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, sft_weight]}
    settings = trl.DPOConfig(
        str(tmp_path), use_cpu=True, bf16=False, activation_checkpointing=False, beta=0.2, **losses
    )
    tokenizer = AutoTokenizer.from_pretrained(models[0])
    theirs = trl.DPOTrainer(
        policy, reference, settings, train_dataset=Dataset.from_list(PAIRS), processing_class=tokenizer
    )
    their_loss = theirs.compute_loss(theirs.model, theirs.data_collator(list(theirs.train_dataset)))

    loaded = load_model(models[1])
    pairs = read_pairs([write_records(tmp_path / "pairs.jsonl", PAIRS)], loaded.vocabulary, Reading())
    blocks = PairBlocks(JoinedPairs(pairs, 64), 32, 0, [tuple(pairs[0].chosen[0][:2].tolist())])
    rows = [blocks.block(index) for index in range(blocks.count)]
    assert len(rows) == 2
    numbers, logprobs = reply_logprobs(loaded.transformer, rows)
    batches = pair_batches([[row] for row in rows], logprobs[np.argsort(numbers)])
    objective = Preference(load_recipe("auto", ["dpo.beta=0.2", f"dpo.sft_weight={sft_weight}"]))
    assert_same(objective, batches, sum(map(objective.count, batches)), models[0], policy, their_loss)


@pytest.mark.parametrize("share", [1.0, 0.6])
def test_the_teachers_divergence_equals_trls_forward_kl(models, backend, uncompiled, share):
    random = np.random.default_rng(0)
    ids = random.integers(0, 390, (3, 13), np.int32)
    targets = np.where(random.random((3, 12)) < 0.6, ids[:, 1:], -1)
    student, teacher = (LlamaForCausalLM.from_pretrained(folder) for folder in models)
    states = [
        model.model(torch.tensor(ids[:, :-1])).last_hidden_state for model in (student, teacher.requires_grad_(False))
    ]
    labels = torch.tensor(targets).long()
    kl, _, _ = _chunked_divergence_loss(*states, student.lm_head.weight, teacher.lm_head.weight, labels >= 0, beta=0.0)
    hard = torch.nn.functional.cross_entropy(
        student.lm_head(states[0]).flatten(0, 1), labels.flatten(), ignore_index=-1
    )

    objective = Distillation(load_recipe("auto", [f"train.teacher_share={share}"]), load_model(models[1]).transformer)
    batch = objective.taught(Batch(mx.array(ids[:, :-1]), mx.array(targets), most_scored=32))
    assert_same(objective, [batch], objective.count(batch.tokens), models[0], student, share * kl + (1 - share) * hard)
