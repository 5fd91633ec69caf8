"""An export's README, in the form of a Hub model card."""

import json
import math
import re

from gabctl import __version__
from gabctl.formats.model_file import Origin, StoredModel
from gabctl.model import FAMILIES, count_parameters

_CHAT = """\
messages = [{"role": "user", "content": "Why is the sky blue?"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=True, return_tensors="pt")
"""
_PLAIN = 'inputs = tokenizer("The river", return_tensors="pt")\n'
_AUTHORS = {"gab": "Gabor Szauer", "wikigpt": "Ma7ee7"}  # of the families whose code an export brings along
_SCORES = {"step": "Training steps", "tokens": "Training tokens", "val_loss": "Held-out loss (nats per token)"}


def _plain(text: str) -> str:
    return re.sub(r"[^\w ./+-]", " ", text)


def _table(rows: dict[str, str]) -> str:
    return "| | |\n| --- | --- |\n" + "\n".join(f"| {name} | {value} |" for name, value in rows.items())


def _shape(stored: StoredModel, dtype: str) -> str:
    config = stored.config
    experts = f"{config.experts} experts of {config.hidden:,}, {config.experts_per_token} per token"
    return _table(
        {
            "Parameters": f"{count_parameters(config):,}",
            "Active per token": f"{count_parameters(config, active=True):,}",
            "Layers": f"{config.layers}",
            "Hidden size": f"{config.dim:,}",
            "Heads × head size": f"{config.heads} × {config.head_dim}",
            "Key-value heads": f"{config.kv_heads}",
            "Feed-forward": experts if config.experts else f"dense, {config.hidden:,}",
            "Vocabulary": f"{config.vocab:,}",
            "Context": f"{config.context:,}",
            "Precision": dtype,
        }
    )


def _training(stored: StoredModel) -> str:
    recipe, scores = stored.provenance.recipe.strip(), stored.provenance.scores
    rows = {
        label: f"{scores[name]:,.4f}" if name == "val_loss" else f"{scores[name]:,}"
        for name, label in _SCORES.items()
        if math.isfinite(scores.get(name, math.nan))
    }
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", recipe))])
    sections = [
        _table(rows) if rows else "No scores came with these weights. `gabctl eval DATA -m .` measures them.",
        f"The recipe:\n\n{fence}toml\n{recipe}\n{fence}" if recipe else "No recipe came with these weights.",
    ]
    return "\n\n".join(sections)


def _credit(origin: Origin) -> tuple[dict[str, str], str]:
    """The keys by which the Hub links a model to its base and licence, and the same in words."""
    on_hub, name = "/" in origin.name, _plain(origin.name)
    keys = {"base_model": on_hub and name, "license": origin.license, "license_name": origin.license_name}
    base = f"[{name}](https://huggingface.co/{name})" if on_hub else name
    licence = origin.license_name or origin.license
    terms = f"Its licence, {_plain(licence)}," if licence else "Its licence, which did not come with its files,"
    return {key: value for key, value in keys.items() if value}, f"It is based on {base}. {terms} applies to it too."


def model_card(name: str, stored: StoredModel, family: str, dtype: str) -> str:
    config, author = stored.config, _AUTHORS.get(family)
    chats = stored.vocabulary is not None and stored.vocabulary.can_chat and not stored.vocabulary.template.improvised
    keys, credit = _credit(stored.origin) if stored.origin else ({}, "")
    keys = {"library_name": "transformers", "pipeline_tag": "text-generation", **keys}
    front = "\n".join(f"{key}: {json.dumps(value)}" for key, value in keys.items())
    kind = f"{'mixture-of-experts' if config.experts else 'dense'} {FAMILIES[family].title}"
    remote = ", trust_remote_code=True" if author else ""
    warning = " `trust_remote_code` runs the Python files in this folder." if author else ""
    return f"""\
---
{front}
tags: [gabctl, {family}]
---

# {_plain(name)}

A {kind} language model, exported by gabctl {__version__}.{f" The architecture is by {author}." if author else ""}
{credit}

{_shape(stored, dtype)}

## Use

It needs `torch` and `transformers>=5.27`.{warning}

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

name = {json.dumps(name)}  # this folder, or its name on the Hub
tokenizer = AutoTokenizer.from_pretrained(name{remote})
model = AutoModelForCausalLM.from_pretrained(name{remote})

{_CHAT if chats else _PLAIN}\
output = model.generate(**inputs, max_new_tokens={max(1, min(256, config.context // 2))})
print(tokenizer.decode(output[0]))
```

gabctl runs the same folder without PyTorch: `gabctl {"chat" if chats else "generate"} -m FOLDER`.

## Training

{_training(stored)}
"""
