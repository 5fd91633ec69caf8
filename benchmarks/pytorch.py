"""The PyTorch peer: the model that `convert --to transformers` exports, at its best settings."""

from collections.abc import Mapping

import numpy as np
import torch

from benchmarks.harness import Measure, seconds
from benchmarks.models import random_ids, random_weights
from gabctl import threads
from gabctl.formats.transformers.configuration_gab import GabConfig
from gabctl.formats.transformers.modeling_gab import GabForCausalLM
from gabctl.model import ModelConfig, family_of


def their_config(config: ModelConfig) -> GabConfig:
    return GabConfig(
        family=family_of(config),
        vocab_size=config.vocab,
        max_position_embeddings=config.context,
        hidden_size=config.dim,
        intermediate_size=config.hidden,
        num_hidden_layers=config.layers,
        num_attention_heads=config.heads,
        head_dim=config.head_dim,
        num_experts=config.experts,
        num_experts_per_tok=config.experts_per_token,
        dropout=config.dropout,
    )


def build(
    config: ModelConfig, weights: Mapping[str, np.ndarray], dtype: torch.dtype = torch.float32, device: str = "cpu"
) -> GabForCausalLM:
    """The model with these weights, named as in `gabctl.model.tensors`."""
    with torch.device("meta"):
        model = GabForCausalLM(their_config(config))
    model.to(dtype).to_empty(device=device).tie_weights()
    for name, values in weights.items():
        parts = {name: values}
        if ".experts." in name:
            parts = {name.replace(".experts.", f".experts.{number}."): part for number, part in enumerate(values)}
        for part_name, part in parts.items():
            model.get_parameter(part_name).data.copy_(torch.tensor(part))
    return model


def _random_model(config: ModelConfig, dtype: torch.dtype, device: str, compiled: bool) -> GabForCausalLM:
    torch.set_num_threads(threads.count())
    torch.set_float32_matmul_precision("highest" if device == "cpu" else "high")
    model = build(config, random_weights(config), dtype, _device(device))
    if compiled:
        # Block by block, one graph serves every layer, and the break at the experts' loop costs nothing else.
        for block in model.model.layers:
            block.compile(dynamic=False)
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    return model


def _device(device: str) -> str:
    if device == "cpu":
        return device
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        raise RuntimeError("this build of PyTorch cannot use the GPU")
    return accelerator.type


def _loss(model: GabForCausalLM, ids: np.ndarray) -> torch.Tensor:
    rows = torch.tensor(ids, dtype=torch.long, device=model.device)
    return model(rows[:, :-1], labels=rows[:, :-1], shift_labels=rows[:, 1:].contiguous(), use_cache=False).loss


def training(
    config: ModelConfig, rows: int, length: int, steps: int, device: str, precision: str, compiled: bool
) -> Measure:
    model = _random_model(config, torch.float32, device, compiled).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0.01, fused=True)
    batches = random_ids(config, rows, length + 1)

    def step() -> None:
        with torch.autocast(model.device.type, torch.bfloat16, enabled=precision == "bf16"):
            loss = _loss(model, next(batches))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    for _ in range(2 * steps - 1):  # oneDNN builds a kernel for each new size of an expert's group
        step()
    return lambda: steps * rows * length / seconds(lambda: [step() for _ in range(steps)])


def scoring(config: ModelConfig, compiled: bool) -> Measure:
    model = _random_model(config, torch.bfloat16, "cpu", compiled).eval()
    windows = random_ids(config, 1, config.context + 1)

    @torch.inference_mode()
    def measure() -> float:
        return config.context / seconds(lambda: _loss(model, next(windows)))

    measure()
    return measure


def generating(config: ModelConfig, tokens: int, device: str) -> Measure:
    model = _random_model(config, torch.bfloat16, device, compiled=False).eval()
    prompts = random_ids(config, 1, 1)

    def measure() -> float:
        prompt = torch.tensor(next(prompts), dtype=torch.long, device=model.device)
        return tokens / seconds(lambda: model.generate(prompt, max_new_tokens=tokens, do_sample=True).tolist())

    measure()
    return measure
