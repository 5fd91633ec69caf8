"""An export's README, in the form of a Hub model card."""

import json
import math
import re

from gabctl import __version__
from gabctl.formats.model_file import StoredModel
from gabctl.formats.provenance import named_family
from gabctl.model import FAMILIES, count_parameters

_AUTHORS = {"gab": "Gabor Szauer", "wikigpt": "Ma7ee7"}
_SCORES = {"step": "Training steps", "tokens": "Training tokens", "val_loss": "Held-out loss (nats per token)"}


def plain(text: str) -> str:
    """A name without anything that Markdown or a Modelfile gives a meaning to."""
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
        _table(rows) if rows else "No scores came with these weights.",
        f"The recipe:\n\n{fence}toml\n{recipe}\n{fence}" if recipe else "No recipe came with these weights.",
    ]
    return "\n\n".join(sections)


def introduction(stored: StoredModel) -> str:
    """What the model is, whose work it builds on, and under which licence."""
    family, origin = named_family(stored.config, stored.provenance), stored.origin
    kind = f"{'mixture-of-experts' if stored.config.experts else 'dense'} {FAMILIES[family].title}"
    sentences = [f"A {kind} language model, exported by gabctl {__version__}."]
    if family in _AUTHORS:
        sentences.append(f"The architecture is by {_AUTHORS[family]}.")
    if origin:
        licence = plain(origin.license_name or origin.license or "") or "which did not come with its files"
        sentences.append(f"It is based on {plain(origin.name)}. Its licence, {licence}, applies to it too.")
    return " ".join(sentences)


def model_card(name: str, stored: StoredModel, dtype: str, *, library: str, use: str) -> str:
    """`library` is the Hub's name for what loads the export, and `use` says how."""
    keys: dict[str, object] = {"library_name": library, "pipeline_tag": "text-generation"}
    if origin := stored.origin:
        base = "/" in origin.name and plain(origin.name)
        keys |= {"base_model": base, "license": origin.license, "license_name": origin.license_name}
    keys["tags"] = ["gabctl", named_family(stored.config, stored.provenance)]
    front = "\n".join(f"{key}: {json.dumps(value)}" for key, value in keys.items() if value)
    sections = [f"---\n{front}\n---", f"# {plain(name)}", introduction(stored), _shape(stored, dtype)]
    return "\n\n".join([*sections, "## Use", use.strip(), "## Training", _training(stored)]) + "\n"
