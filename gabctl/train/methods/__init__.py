"""The kinds of run. A new one is a `Method` in a module here, and a line in `_METHODS`."""

from pkgutil import resolve_name

from gabctl.runs.folder import Kind
from gabctl.train.methods.base import Method

_METHODS: dict[Kind, str] = {
    "pretrain": "imitation:Pretraining",
    "finetune": "imitation:FineTuning",
    "dpo": "dpo:Dpo",
    "grpo": "grpo:Grpo",
}


def method_of(kind: Kind) -> type[Method]:
    return resolve_name(f"{__name__}.{_METHODS[kind]}")
