"""A folder that Transformers loads with `trust_remote_code=True`, and that gabctl reads back."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from gabctl import ops
from gabctl.errors import InputError
from gabctl.formats.families import config_fields
from gabctl.formats.json_files import read_json
from gabctl.formats.model_file import Format, ModelFile, StoredModel, WriteOptions
from gabctl.formats.model_record import VERSION
from gabctl.formats.safetensors.model import write_safetensors
from gabctl.formats.transformers.card import model_card
from gabctl.formats.transformers.tokenizer import pad_id, tokenizer_config, tokenizer_json
from gabctl.runs.folder import MODEL_FILE
from gabctl.tokenizer import END_OF_TEXT
from gabctl.tokenizer.markers import END

_CODE = "configuration_gab.py", "modeling_gab.py", "tokenization_gab.py"
_SETTINGS = "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"
_FILES = (*_CODE, *_SETTINGS, "vocab.json", "README.md", MODEL_FILE)
_MARK = "gabctl_export_version"
_TORCH_DTYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}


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


def _texts(stored: StoredModel, dtype: str, name: str) -> dict[str, str]:
    vocabulary = stored.vocabulary
    assert vocabulary is not None
    stops = [id for marker in (END, END_OF_TEXT) if (id := vocabulary.marker(marker)) is not None]
    tokenizer = tokenizer_config(vocabulary, stored.config.context)
    ids = {"eos_token_id": stops or None, "pad_token_id": pad_id(vocabulary)}
    config = config_fields(stored.config) | {
        "architectures": ["GabForCausalLM"],
        "auto_map": {
            "AutoConfig": "configuration_gab.GabConfig",
            "AutoModel": "modeling_gab.GabModel",
            "AutoModelForCausalLM": "modeling_gab.GabForCausalLM",
        },
        "dtype": _TORCH_DTYPES[dtype],
        **ids,
        _MARK: VERSION,
    }
    generation: dict[str, Any] = {**ids, "suppress_tokens": list(range(vocabulary.size, stored.config.vocab)) or None}
    settings = zip(_SETTINGS, (config, generation, tokenizer_json(vocabulary), tokenizer), strict=True)
    return {
        **{file: Path(__file__).with_name(file).read_text("utf-8") for file in _CODE},
        **{
            file: json.dumps(fields, indent=None if file == "tokenizer.json" else 2) + "\n" for file, fields in settings
        },
        "vocab.json": vocabulary.to_json(),
        "README.md": model_card(name, stored, dtype, chats="chat_template" in tokenizer),
    }


def _write(folder: Path, stored: StoredModel, options: WriteOptions) -> None:
    """Everything is written to a hidden folder first, so a failure leaves `folder` as it was."""
    name = folder.resolve().name
    partial = (folder if folder.exists() else folder.parent) / f".{name}.{os.getpid()}.partial"
    partial.mkdir(parents=True)
    try:
        for file, text in _texts(stored, options.dtype or stored.dtype, name).items():
            (partial / file).write_text(text, "utf-8")
        write_safetensors(partial / MODEL_FILE, stored, options.dtype, sync=False, progress=options.progress)
        if folder.exists():
            for file in _FILES:
                (partial / file).replace(folder / file)
        else:
            partial.rename(folder)
    except OSError as error:
        error.filename = str(folder)
        raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


TRANSFORMERS = Format(
    "transformers",
    write=_write,
    outputs=lambda folder: [folder / name for name in reversed(_FILES)],
    admit=_admit,
    owns=_is_export,
)
