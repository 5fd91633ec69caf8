"""The peer of `gabctl grpo`: TRL's trainer with PEFT's LoRA on every linear layer."""

import json
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from benchmarks.harness import CACHE, seconds
from benchmarks.peers import best_precision
from benchmarks.pytorch import DTYPES
from gabctl import threads
from gabctl.infer.answers.matching import matches
from gabctl.train.recipe.grpo_table import GrpoSettings

_LEARNING_RATE = 6e-4  # about gabctl's, whose random factor starts twice as large, so that replies shorten alike
_PAGES = {"page_size": 16, "num_blocks": 1024, "max_batch_tokens": 512}  # by default the cache takes half the memory


def _reward(completions: list[Any], answer: list[str], **_: object) -> list[float]:
    return [
        float(matches("number", reply[0]["content"], right)) for reply, right in zip(completions, answer, strict=True)
    ]


def training_seconds(folder: Path, questions: Path, shape: GrpoSettings, steps: int, *, continuous: bool) -> float:
    """It has no reference model and computes no activation twice. A micro-batch of one group has little padding."""
    torch.set_num_threads(threads.count())
    records = [json.loads(line) for line in questions.read_text().splitlines()]
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": one["question"]}], **one} for one in records])
    settings = GRPOConfig(
        str(CACHE / "trl-grpo"), max_steps=steps, per_device_train_batch_size=shape.group_size, loss_type="dr_grpo",
        gradient_accumulation_steps=shape.questions_per_step, num_generations=shape.group_size,
        max_completion_length=shape.max_tokens, temperature=shape.temperature, learning_rate=_LEARNING_RATE,
        use_cpu=True, bf16=best_precision() == "bf16", activation_checkpointing=False, optim="adamw_torch_fused",
        save_strategy="no", logging_strategy="no", disable_tqdm=True, pad_to_multiple_of=None,
        use_transformers_continuous_batching=continuous, transformers_continuous_batching_config=_PAGES,
    )  # fmt: skip
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES[best_precision()])
    adapters = LoraConfig(r=16, lora_alpha=16, target_modules="all-linear")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return seconds(GRPOTrainer(model, _reward, settings, data, processing_class=tokenizer, peft_config=adapters).train)
