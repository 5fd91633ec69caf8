"""A folder that Transformers loads, and that gabctl reads back.

An open family loads as itself. Gab and WikiGPT bring their own code, and need `trust_remote_code=True`.
"""

import json
from pathlib import Path
from typing import Any

from gabctl import ops
from gabctl.errors import InputError
from gabctl.formats.card import model_card
from gabctl.formats.exports import export_folder, has_mark, is_for_chat, require_vocabulary
from gabctl.formats.families import OPEN_FAMILIES, config_fields
from gabctl.formats.families.tensor_names import published_names
from gabctl.formats.json_files import json_text
from gabctl.formats.model_file import Format, ModelFile, StoredModel, WriteOptions
from gabctl.formats.provenance import named_family
from gabctl.formats.safetensors.model import write_safetensors
from gabctl.formats.transformers.tokenizer import TOKENIZER_FILES, special_ids, tokenizer_files
from gabctl.runs.folder import MODEL_FILE

_CODE = "configuration_gab.py", "modeling_gab.py"
_FILES = (MODEL_FILE, "config.json", "generation_config.json", "README.md", *TOKENIZER_FILES, *_CODE)
_MARK = "gabctl_export_version"
TORCH_DTYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
_CHAT = """\
messages = [{"role": "user", "content": "Why is the sky blue?"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
"""
_PLAIN = 'inputs = tokenizer("The river", return_tensors="pt")\n'
_REMOTE_CLASSES = {
    "architectures": ["GabForCausalLM"],
    "auto_map": {
        "AutoConfig": "configuration_gab.GabConfig",
        "AutoModel": "modeling_gab.GabModel",
        "AutoModelForCausalLM": "modeling_gab.GabForCausalLM",
    },
}


def _admit(source: ModelFile, dtype: ops.Dtype | None) -> ops.Dtype | None:
    if (dtype or source.dtype) not in TORCH_DTYPES:
        raise InputError(
            f"Transformers cannot load gabctl's {dtype or source.dtype} weights. Pass --dtype f32 or --dtype bf16."
        )
    require_vocabulary(source)
    return dtype


def generation_config(stored: StoredModel, **more: Any) -> str:
    assert stored.vocabulary is not None
    sampling: dict[str, Any] = {**stored.sampling, "do_sample": True}
    if stored.sampling.get("temperature") == 0:  # Transformers refuses that, and the settings of sampling without it
        sampling = {"do_sample": False, "repetition_penalty": sampling.get("repetition_penalty")}
    elif stored.sampling.keys() <= {"repetition_penalty"}:
        del sampling["do_sample"]
    fields = special_ids(stored.vocabulary) | sampling | more
    return json_text({key: value for key, value in fields.items() if value is not None})


def _use(name: str, stored: StoredModel, own_code: bool) -> str:
    chats = is_for_chat(stored)
    remote = ", trust_remote_code=True" if own_code else ""
    warning = " `trust_remote_code` runs the Python files in this folder." if own_code else ""
    return f"""\
It needs `torch` and `transformers>=5.27`.{warning}

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

name = {json.dumps(name)}  # this folder, or its name on the Hub
tokenizer = AutoTokenizer.from_pretrained(name{remote})
model = AutoModelForCausalLM.from_pretrained(name{remote})

{_CHAT if chats else _PLAIN}\
output = model.generate(**inputs, max_new_tokens={max(1, min(256, stored.config.context // 2))})
print(tokenizer.decode(output[0]))
```

gabctl runs the same folder without PyTorch: `gabctl {"chat" if chats else "generate"} -m FOLDER`.
"""


def _texts(stored: StoredModel, family: str, dtype: str, name: str) -> dict[str, str]:
    vocabulary, spelling = stored.vocabulary, OPEN_FAMILIES.get(family)
    assert vocabulary is not None
    classes = {"architectures": [spelling.architecture]} if spelling else _REMOTE_CLASSES
    config = config_fields(stored.config, family) | classes | {"dtype": TORCH_DTYPES[dtype]}
    unused = list(range(vocabulary.size, stored.config.vocab))
    return {
        **{file: Path(__file__).with_name(file).read_text("utf-8") for file in (() if spelling else _CODE)},
        **tokenizer_files(stored, family, own_code=not spelling),
        "config.json": json_text(config | special_ids(vocabulary) | {_MARK: 1}),
        "generation_config.json": generation_config(stored, suppress_tokens=unused or None),
        "README.md": model_card(name, stored, dtype, library="transformers", use=_use(name, stored, spelling is None)),
    }


def _write(folder: Path, stored: StoredModel, options: WriteOptions) -> None:
    family = named_family(stored.config, stored.provenance)
    names = published_names(OPEN_FAMILIES[family], stored.config) if family in OPEN_FAMILIES else {}
    texts = _texts(stored, family, options.dtype or stored.dtype, folder.resolve().name)
    with export_folder(folder, texts, _FILES) as partial:
        weights = partial / MODEL_FILE
        write_safetensors(weights, stored, options.dtype, sync=False, progress=options.progress, names=names)


def _owns(folder: Path) -> bool:
    """`save_pretrained` passes the mark on to whatever was trained from an export, and adds its own version."""
    config = folder / "config.json"
    return has_mark(config, _MARK) and not has_mark(config, '"transformers_version"')


TRANSFORMERS: Format = Format(
    "transformers",
    write=_write,
    outputs=lambda folder: [folder / name for name in _FILES],
    admit=_admit,
    owns=_owns,
)
