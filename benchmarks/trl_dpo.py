"""The peer of `gabctl dpo`: TRL's trainer with PEFT's LoRA on every linear layer."""

from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

from benchmarks.harness import CACHE, Measure, seconds, warmed
from benchmarks.peers import best_precision
from benchmarks.pytorch import DTYPES
from gabctl import threads


def training(folder: Path, records: list[dict[str, str]]) -> Measure:
    """Pairs a second, over one pass. Those of like length share a batch, and no activation is computed twice."""
    torch.set_num_threads(threads.count())
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    ordered = sorted(
        records, key=lambda record: len(record["prompt"]) + max(len(record["chosen"]), len(record["rejected"]))
    )
    pairs = [{name: [{"role": role, "content": record[name]}] for name, role in roles.items()} for record in ordered]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES[best_precision()])
    settings = DPOConfig(
        str(CACHE / "trl-dpo"), num_train_epochs=1, per_device_train_batch_size=8, train_sampling_strategy="sequential",
        use_cpu=True, bf16=best_precision() == "bf16", activation_checkpointing=False, optim="adamw_torch_fused",
        save_strategy="no", logging_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    adapters = LoraConfig(r=16, target_modules="all-linear")
    trainer = DPOTrainer(
        model, args=settings, train_dataset=Dataset.from_list(pairs),
        processing_class=AutoTokenizer.from_pretrained(folder), peft_config=adapters,
    )  # fmt: skip
    return warmed(lambda: len(pairs) / seconds(trainer.train))
