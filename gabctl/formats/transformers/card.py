"""An export's README, in the form of a Hub model card."""

import json
import math
import re

from gabctl import __version__
from gabctl.formats.model_file import StoredModel
from gabctl.model import count_parameters, family_of

_CHAT = """\
messages = [{"role": "user", "content": "Why is the sky blue?"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=True, return_tensors="pt")
"""
_PLAIN = 'inputs = tokenizer("The river", return_tensors="pt")\n'
_SCORES = {"step": "Training steps", "tokens": "Training tokens", "val_loss": "Held-out loss (nats per token)"}


def _table(rows: dict[str, str]) -> str:
    return "| | |\n| --- | --- |\n" + "\n".join(f"| {name} | {value} |" for name, value in rows.items())


def _shape(stored: StoredModel, dtype: str) -> str:
    config = stored.config
    experts = f"{config.experts} experts of {config.hidden:,}, {config.experts_per_token} per token"
    return _table(
        {
            "Parameters": f"{count_parameters(config):,}",
            "Active per token": f"{count_parameters(config, active=True):,}",
            "Blocks": f"{config.layers}",
            "Width": f"{config.dim:,}",
            "Heads × head size": f"{config.heads} × {config.head_dim}",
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


def model_card(name: str, stored: StoredModel, dtype: str, *, chats: bool) -> str:
    config = stored.config
    kind = "WikiGPT" if family_of(config) == "wikigpt" else "mixture-of-experts Gab" if config.experts else "dense Gab"
    author = "Ma7ee7" if family_of(config) == "wikigpt" else "Gabor Szauer"
    title = re.sub(r"[^\w .+-]", " ", name)
    return f"""\
---
library_name: transformers
pipeline_tag: text-generation
tags: [gabctl, {family_of(config)}]
---

# {title}

A {kind} language model, exported by gabctl {__version__}. The architecture is by {author}.

{_shape(stored, dtype)}

## Use

It needs `torch` and `transformers>=5.27`. `trust_remote_code` runs the Python files in this folder.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

name = {json.dumps(name)}  # this folder, or its name on the Hub
tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True)

{_CHAT if chats else _PLAIN}\
output = model.generate(**inputs, max_new_tokens={max(1, min(256, config.context // 2))})
print(tokenizer.decode(output[0]))
```

gabctl runs the same folder without PyTorch: `gabctl {"chat" if chats else "generate"} -m FOLDER`.

## Training

{_training(stored)}
"""
