"""The PyTorch peer: the model that `convert --to transformers` exports, at its best settings."""

from collections.abc import Mapping

import numpy as np
import torch

from benchmarks.harness import Measure, seconds
from benchmarks.models import random_ids, random_weights
from gabctl import ops, threads
from gabctl.formats.transformers.configuration_gab import GabConfig
from gabctl.formats.transformers.modeling_gab import GabForCausalLM, GabMixture
from gabctl.model import ModelConfig, family_of

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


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


class BatchedMixture(GabMixture):
    """The exported mixture as one would write it to train on a GPU: fixed shapes, and one product for all experts."""

    def __init__(self, mixture: GabMixture) -> None:
        torch.nn.Module.__init__(self)
        self.config, self.router = mixture.config, mixture.router
        self.up, self.bias, self.down = (
            torch.nn.Parameter(torch.stack([expert.get_parameter(name).detach() for expert in mixture.experts]))
            for name in ("up_proj.weight", "up_bias", "down_proj.weight")
        )

    def forward(self, x: torch.Tensor, logits: torch.Tensor, with_loss: bool) -> tuple[torch.Tensor, torch.Tensor]:
        config, count, tokens = self.config, self.config.num_experts, len(x)
        best, chosen = logits.topk(config.num_experts_per_tok)
        shares, chosen = best.softmax(-1).T, chosen.T.flatten()
        capacity = ops.expert_capacity(config.capacity_factor, len(chosen), count)
        running = (chosen == torch.arange(count, device=x.device)[:, None]).cumsum(-1)
        ranks = running.gather(0, chosen[None])[0] - 1
        slots = torch.where(ranks < capacity, chosen * capacity + ranks, count * capacity)
        sources = slots.new_zeros(count * capacity + 1).scatter(0, slots, torch.arange(len(slots), device=x.device))
        rows = x[sources[:-1] % tokens].view(count, capacity, -1)
        hidden = torch.nn.functional.gelu(rows @ self.up.mT + self.bias[:, None])
        outputs = (hidden @ self.down.mT).flatten(0, 1)[slots % (count * capacity)].view(*shares.shape, -1)
        mixed = (outputs * (shares * (ranks < capacity).view_as(shares))[..., None]).sum(0)
        balance = count * (running[:, -1] / len(chosen) * logits.softmax(-1).mean(0)).sum()
        z = logits.logsumexp(-1).square().mean()
        return mixed, config.router_aux_loss_coef * balance + config.router_z_loss_coef * z


def _random_model(
    config: ModelConfig, dtype: torch.dtype, device: str, compiled: bool, batched: bool = False
) -> GabForCausalLM:
    torch.set_num_threads(threads.count())
    torch.set_float32_matmul_precision("highest" if device == "cpu" else "high")
    model = build(config, random_weights(config), dtype, torch_device(device))
    if batched:
        for block in model.model.layers:
            block.mlp = BatchedMixture(block.mlp)
    if compiled:
        # Block by block, one graph serves every layer, and the break at the experts' loop costs nothing else.
        for block in model.model.layers:
            block.compile(dynamic=False)
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    return model


def torch_device(device: str) -> str:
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
    config: ModelConfig,
    rows: int,
    length: int,
    steps: int,
    device: str,
    precision: str,
    compiled: bool,
    batched: bool = False,
) -> Measure:
    model = _random_model(config, torch.float32, device, compiled, batched).train()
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


def scoring(config: ModelConfig, precision: str, compiled: bool) -> Measure:
    model = _random_model(config, DTYPES[precision], "cpu", compiled).eval()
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
