"""A folder that Transformers loads, and that gabctl reads back.

An open family loads as itself. Gab and WikiGPT bring their own code, and need `trust_remote_code=True`.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from gabctl import ops
from gabctl.errors import InputError
from gabctl.files import partial_output
from gabctl.formats.families import OPEN_FAMILIES, config_fields
from gabctl.formats.families.tensor_names import published_names
from gabctl.formats.json_files import read_json
from gabctl.formats.model_file import Format, ModelFile, StoredModel, WriteOptions
from gabctl.formats.provenance import named_family
from gabctl.formats.safetensors.model import write_safetensors
from gabctl.formats.transformers.card import model_card
from gabctl.formats.transformers.tokenizer import special_ids, tokenizer_files
from gabctl.runs.folder import MODEL_FILE

_CODE = "configuration_gab.py", "modeling_gab.py", "tokenization_gab.py"
_TOKENIZER = "tokenizer.json", "tokenizer_config.json", "vocab.json"
_FILES = (MODEL_FILE, "config.json", "generation_config.json", "README.md", *_TOKENIZER, *_CODE)
_MARK = "gabctl_export_version"
_TORCH_DTYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
_REMOTE_CLASSES = {
    "architectures": ["GabForCausalLM"],
    "auto_map": {
        "AutoConfig": "configuration_gab.GabConfig",
        "AutoModel": "modeling_gab.GabModel",
        "AutoModelForCausalLM": "modeling_gab.GabForCausalLM",
    },
}


def _is_export(folder: Path) -> bool:
    """Whether gabctl wrote this folder's model files."""
    with suppress(InputError, OSError):
        return _MARK in read_json(folder / "config.json")
    return False


def _admit(source: ModelFile, dtype: ops.Dtype | None) -> ops.Dtype | None:
    if (dtype or source.dtype) not in _TORCH_DTYPES:
        raise InputError(
            f"Transformers cannot load gabctl's {dtype or source.dtype} weights. Pass --dtype f32 or --dtype bf16."
        )
    if source.vocabulary is None:
        raise InputError(f"{source.files[0]} comes without a vocabulary, which the tokenizer needs. Pass -v VOCAB.")
    return dtype


def _json(fields: dict[str, Any]) -> str:
    return json.dumps(fields, indent=2) + "\n"


def _sampling(stored: StoredModel) -> dict[str, Any]:
    if stored.sampling.get("temperature") == 0:  # Transformers refuses that, and the settings of sampling without it
        return {"do_sample": False, "repetition_penalty": stored.sampling.get("repetition_penalty")}
    samples = stored.sampling.keys() - {"repetition_penalty"}
    return {**stored.sampling, "do_sample": True if samples else None}


def _texts(stored: StoredModel, family: str, dtype: str, name: str) -> dict[str, str]:
    vocabulary, spelling = stored.vocabulary, OPEN_FAMILIES.get(family)
    assert vocabulary is not None
    ids = special_ids(vocabulary)
    classes = {"architectures": [spelling.architecture]} if spelling else _REMOTE_CLASSES
    config = config_fields(stored.config, family) | classes | {"dtype": _TORCH_DTYPES[dtype], **ids, _MARK: 1}
    generation = (
        ids | _sampling(stored) | {"suppress_tokens": list(range(vocabulary.size, stored.config.vocab)) or None}
    )
    code: tuple[str, ...] = () if spelling else _CODE
    tokenizer = tokenizer_files(vocabulary, stored.config.context, own_code=not spelling)
    if family == "qwen2" and not stored.origin:
        # Transformers splits any Qwen2 model's text by Qwen's rules, unless the folder offers a tokenizer class. It
        # need not be allowed to run that class.
        offer = {"auto_map": {"AutoTokenizer": [None, "tokenization_gab.PlainTokenizer"]}}
        tokenizer["tokenizer_config.json"] = _json(json.loads(tokenizer["tokenizer_config.json"]) | offer)
        code = ("tokenization_gab.py",)
    return {
        **{file: Path(__file__).with_name(file).read_text("utf-8") for file in code},
        **tokenizer,
        "config.json": _json(config),
        "generation_config.json": _json({key: value for key, value in generation.items() if value is not None}),
        "README.md": model_card(name, stored, family, dtype),
    }


def _write(folder: Path, stored: StoredModel, options: WriteOptions) -> None:
    """Everything is written to a hidden folder first, so a failure leaves `folder` as it was."""
    family = named_family(stored.config, stored.provenance)
    names = published_names(OPEN_FAMILIES[family], stored.config) if family in OPEN_FAMILIES else {}
    texts = _texts(stored, family, options.dtype or stored.dtype, folder.resolve().name)
    with partial_output(folder, folder if folder.exists() else folder.parent, is_folder=True) as partial:
        for file, text in texts.items():
            (partial / file).write_text(text, "utf-8")
        weights = partial / MODEL_FILE
        write_safetensors(weights, stored, options.dtype, sync=False, progress=options.progress, names=names)
        if not folder.exists():
            partial.rename(folder)
            return
        for file in _FILES:
            if (partial / file).exists():
                (partial / file).replace(folder / file)
            else:  # an earlier export's, of another family
                (folder / file).unlink(missing_ok=True)


TRANSFORMERS: Format = Format(
    "transformers",
    write=_write,
    outputs=lambda folder: [folder / name for name in _FILES],
    admit=_admit,
    owns=_is_export,
)
