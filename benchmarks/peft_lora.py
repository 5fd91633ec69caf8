"""The fine-tuning peer: PEFT's LoRA on every linear layer, or every weight in PyTorch, trained on the replies alone."""

import math
import random
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from benchmarks.harness import Measure, seconds
from benchmarks.open_models import OpenModel
from benchmarks.peers import best_precision
from benchmarks.pytorch import DTYPES
from benchmarks.tasks import read_pairs
from gabctl import threads

_BATCH, _ANSWERING_BATCH, _RANK = 8, 100, 16

type Example = tuple[list[int], list[int]]  # the ids of a prompt and of its reply


class Tuned(NamedTuple):
    seconds: float  # of training alone
    answers: list[str]  # to the test questions


def _prompt(tokenizer: Any, question: str) -> list[int]:
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def _padded(rows: list[list[int]], filler: int, device: str) -> torch.Tensor:
    """On the left, so that the replies end together and logits are needed only there."""
    longest = max(map(len, rows))
    return torch.tensor([[filler] * (longest - len(row)) + row for row in rows], device=device)


def _inputs(rows: list[list[int]], device: str) -> dict[str, torch.Tensor]:
    mask = _padded([[1] * len(row) for row in rows], 0, device)
    return {"input_ids": _padded(rows, 0, device), "attention_mask": mask}


class _Tuner:
    def __init__(self, name: str | Path, device: str, lr: float, *, lora: bool) -> None:
        self.device, self.dtype = device, DTYPES[best_precision() if device == "cpu" else "bf16"]
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.base = AutoModelForCausalLM.from_pretrained(name, dtype=self.dtype if lora else torch.float32).to(device)
        adapters = LoraConfig(r=_RANK, lora_alpha=2 * _RANK, target_modules="all-linear")
        self.model = get_peft_model(self.base, adapters) if lora else self.base
        self.trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr, weight_decay=0, fused=True)

    def examples(self, pairs: list[list[str]]) -> list[Example]:
        tokenizer = self.tokenizer
        return [
            (
                _prompt(tokenizer, question),
                [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id],
            )
            for question, answer in pairs
        ]

    def step(self, batch: list[Example]) -> None:
        labels = _padded([reply for _, reply in batch], -100, self.device)
        inputs = _inputs([prompt + reply[:-1] for prompt, reply in batch], self.device)
        with torch.autocast(self.device, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            logits = self.model(**inputs, logits_to_keep=labels.shape[1], use_cache=False).logits
        torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


def _batches(examples: list[Example]) -> list[list[Example]]:
    return [examples[start : start + _BATCH] for start in range(0, len(examples), _BATCH)]


def training(model: OpenModel, pairs: list[list[str]], lora: bool, compiled: bool) -> Measure:
    """Examples a second. Those of like length share a batch, so that little is padding."""
    torch.set_num_threads(threads.count())
    tuner = _Tuner(model.folder(), "cpu", 1e-5, lora=lora)
    if compiled:
        for block in tuner.base.model.layers:  # one graph serves every block and length
            block.compile(dynamic=True)
    batches = _batches(sorted(tuner.examples(pairs), key=lambda example: sum(map(len, example))))
    tuner.step(batches[-1])
    return lambda: len(pairs) / seconds(lambda: [tuner.step(batch) for batch in batches])


def fine_tune(name: str, task: str, lr: float, epochs: int, seed: int, device: str) -> Tuned:
    torch.manual_seed(seed)
    tuner = _Tuner(name, device, lr, lora=True)
    tokenizer, model, examples = tuner.tokenizer, tuner.model, tuner.examples(read_pairs(task, "train"))
    steps = epochs * math.ceil(len(examples) / _BATCH)
    schedule = get_linear_schedule_with_warmup(tuner.optimizer, steps // 20, steps)
    order, began = random.Random(seed), time.perf_counter()
    for _ in range(epochs):
        order.shuffle(examples)
        for batch in _batches(examples):
            tuner.step(batch)
            schedule.step()
    took = time.perf_counter() - began

    prompts, answers = [_prompt(tokenizer, question) for question, _ in read_pairs(task, "test")], []
    most = 2 * max(len(reply) for _, reply in examples)
    for start in range(0, len(prompts), _ANSWERING_BATCH):
        inputs = _inputs(prompts[start : start + _ANSWERING_BATCH], device)
        ids = model.eval().generate(**inputs, max_new_tokens=most, do_sample=False)
        answers += tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return Tuned(took, answers)
