"""The fine-tuning peer: PEFT's LoRA on every linear layer, trained on the replies alone."""

import math
import random
import time
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from benchmarks.tasks import read_pairs

_BATCH, _ANSWERING_BATCH, _RANK = 8, 100, 16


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


def fine_tune(name: str, task: str, lr: float, epochs: int, seed: int, device: str) -> Tuned:
    torch.manual_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(name)
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    model = get_peft_model(base, LoraConfig(r=_RANK, lora_alpha=2 * _RANK, target_modules="all-linear"))
    examples = [
        (_prompt(tokenizer, question), [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id])
        for question, answer in read_pairs(task, "train")
    ]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr, weight_decay=0, fused=True)
    steps = epochs * math.ceil(len(examples) / _BATCH)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
    order, began = random.Random(seed), time.perf_counter()
    for _ in range(epochs):
        order.shuffle(examples)
        for start in range(0, len(examples), _BATCH):
            batch = examples[start : start + _BATCH]
            labels = _padded([reply for _, reply in batch], -100, device)
            inputs = _inputs([prompt + reply[:-1] for prompt, reply in batch], device)
            with torch.autocast(device, torch.bfloat16):
                logits = model(**inputs, logits_to_keep=labels.shape[1], use_cache=False).logits
            torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten()).backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    seconds = time.perf_counter() - began

    prompts, answers = [_prompt(tokenizer, question) for question, _ in read_pairs(task, "test")], []
    most = 2 * max(len(reply) for _, reply in examples)
    for start in range(0, len(prompts), _ANSWERING_BATCH):
        inputs = _inputs(prompts[start : start + _ANSWERING_BATCH], device)
        ids = model.eval().generate(**inputs, max_new_tokens=most, do_sample=False)
        answers += tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return Tuned(seconds, answers)
