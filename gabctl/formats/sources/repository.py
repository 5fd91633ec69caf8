"""What an open model's folder says of it besides its shape: how to sample from it, its name and its licence."""

import re
from pathlib import Path

import msgspec

from gabctl.formats.json_files import checked, read_json
from gabctl.formats.model_file import Origin, Sampling

GENERATION_CONFIG, CARD = "generation_config.json", "README.md"
_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)
_CACHED = re.compile(r"models--([\w.-]+?)--([\w.-]+)")  # a repository's folder in the Hub's cache


def read_sampling(folder: Path) -> dict[str, float]:
    """A model that asks for sampling gets Transformers' defaults for the rest. One that says nothing gets gabctl's."""
    path = folder / GENERATION_CONFIG
    fields = {key: value for key, value in read_json(path).items() if value is not None} if path.exists() else {}
    if fields.get("top_k") == -1:  # vLLM's way to switch it off
        fields["top_k"] = 0
    if "do_sample" in fields:
        fields = {"top_p": 1.0} | fields if fields["do_sample"] else fields | {"temperature": 0.0}
    return msgspec.to_builtins(checked(fields, Sampling, path))


def read_origin(folder: Path) -> Origin:
    folder, card = folder.absolute(), folder / CARD
    cached = _CACHED.fullmatch(folder.parent.parent.name)
    front = _FRONT_MATTER.match(card.read_text("utf-8-sig", "replace")) if card.is_file() else None
    # A licence that the Hub does not list is called "other", and has its name under a second key.
    stated = dict(re.findall(r"""(?m)^(license|license_name):\s*(?:- )?["']?([\w.+-]+)""", front[1] if front else ""))
    name = "/".join(cached.groups()) if cached else folder.resolve().name
    return Origin(name, stated.get("license"), stated.get("license_name"))
