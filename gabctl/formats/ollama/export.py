"""A folder for `ollama create`: a GGUF file, a Modelfile and a model card."""

import re
import shlex
from pathlib import Path

from gabctl import ops
from gabctl.errors import InputError
from gabctl.formats.card import introduction, model_card
from gabctl.formats.exports import as_argument, export_folder, has_mark, holds_texts, is_for_chat, require_vocabulary
from gabctl.formats.gguf.export import GGUF, holds_gguf, write_gguf
from gabctl.formats.gguf.tokenizer import splits_as_qwen
from gabctl.formats.model_file import Format, ModelFile, StoredModel, WriteOptions
from gabctl.formats.ollama.template import PLAIN, find_layout, go_template, trims
from gabctl.formats.thinking import may_think
from gabctl.model import family_of

_WEIGHTS, _MODELFILE = "model.gguf", "Modelfile"
_FILES = _WEIGHTS, _MODELFILE, "README.md"
_MARK = "# Written by gabctl convert --to ollama"
_LONGEST_NAME = 80
_USUAL_CONTEXT = 4096  # Ollama's default on all but the largest GPUs


def _name(folder: Path) -> str:
    """The folder's name, as far as Ollama allows it."""
    return re.sub(r"[^a-z0-9_.]+", "-", folder.resolve().name.lower())[:_LONGEST_NAME].strip("-.") or "model"


def _commands(name: str, modelfile: str) -> list[list[str]]:
    return [["ollama", "create", name, "-f", modelfile], ["ollama", "run", name]]


def _admit(source: ModelFile, dtype: ops.Dtype | None) -> ops.Dtype | None:
    dtype = GGUF.admit(source, dtype)
    if is_for_chat(source) and find_layout(require_vocabulary(source)) is None:
        raise InputError(
            f"the chat template of {source.files[0]} does more than put fixed text between messages, so gabctl cannot "
            "write it for Ollama. Convert the model to a .gguf file: llama-server runs the template as it is."
        )
    return dtype


def _differences(source: ModelFile) -> list[str]:
    vocabulary, found = require_vocabulary(source), GGUF.differences(source)
    if family_of(source.config).startswith("qwen3") and not splits_as_qwen(vocabulary):
        found.append(
            "Ollama 0.24 splits any Qwen3's text by Qwen's rules, and so gets other ids. llama-server does not."
        )
    if source.config.context > _USUAL_CONTEXT:
        found.append(
            f"Without a large GPU, Ollama keeps {_USUAL_CONTEXT:,} of this model's {source.config.context:,} tokens of "
            "context. Start it with OLLAMA_CONTEXT_LENGTH set for more."
        )
    if not is_for_chat(source):
        return [*found, "This model was not tuned to chat, so Ollama continues the prompt as plain text."]
    if vocabulary.template.call_format:
        found.append("The Modelfile's template has no tools. llama-server runs the whole template.")
    if trims(vocabulary):
        found.append("The Modelfile's template keeps white space round a message, which the model's own strips.")
    return found


def _modelfile(stored: StoredModel) -> str:
    assert stored.vocabulary is not None
    template = go_template(stored.vocabulary, may_think=may_think(stored)) if is_for_chat(stored) else PLAIN
    # Unless told otherwise Ollama penalises repeats, which changes even a greedy reply.
    sampling = {"repetition_penalty": 1, **stored.sampling}
    sampling["repeat_penalty"] = sampling.pop("repetition_penalty")
    parameters = [f"PARAMETER {key} {value}" for key, value in sampling.items()]
    licence = [f'LICENSE """{introduction(stored)}"""'] if stored.origin else []
    return "\n".join([_MARK, f"FROM ./{_WEIGHTS}", f'TEMPLATE """{template}"""', *parameters, *licence]) + "\n"


def _texts(folder: Path, stored: StoredModel, options: WriteOptions) -> dict[str, str]:
    name = _name(folder)
    use = "In this folder:\n\n```sh\n" + "\n".join(map(shlex.join, _commands(name, _MODELFILE))) + "\n```"
    card = model_card(name, stored, options.dtype or stored.dtype, library="gguf", use=use)
    return {_MODELFILE: _modelfile(stored), "README.md": card}


def _write(folder: Path, stored: StoredModel, options: WriteOptions) -> None:
    with export_folder(folder, _texts(folder, stored, options), _FILES) as partial:
        write_gguf(partial / _WEIGHTS, _name(folder), stored, options)


def _holds(folder: Path, stored: StoredModel, options: WriteOptions) -> bool:
    same_template = holds_texts(folder, {_MODELFILE: _modelfile(stored)})
    return same_template and holds_gguf(folder / _WEIGHTS, _name(folder), stored, options)


OLLAMA: Format = Format(
    "ollama",
    write=_write,
    outputs=lambda folder: [folder / name for name in _FILES],
    admit=_admit,
    owns=lambda folder: has_mark(folder / _MODELFILE, _MARK),
    bits=GGUF.bits,
    commands=lambda folder, source: _commands(_name(folder), as_argument(folder / _MODELFILE)),
    differences=_differences,
    holds=_holds,
)
