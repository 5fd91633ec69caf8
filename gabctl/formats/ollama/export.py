"""A folder for `ollama create`: a GGUF file, a Modelfile and a model card."""

import re
import shlex
from pathlib import Path

from gabctl import ops
from gabctl.errors import InputError
from gabctl.formats.card import introduction, model_card
from gabctl.formats.exports import as_argument, export_folder, has_mark, holds_texts, require_vocabulary
from gabctl.formats.gguf.export import GGUF, holds_gguf, write_gguf
from gabctl.formats.model_file import Format, ModelFile, StoredModel, WriteOptions
from gabctl.formats.ollama.template import PLAIN, find_layout, go_template, trims
from gabctl.formats.thinking import may_think

_WEIGHTS, _MODELFILE = "model.gguf", "Modelfile"
_FILES = _WEIGHTS, _MODELFILE, "README.md"
_MARK = "# Written by gabctl convert --to ollama"
_LONGEST_NAME = 80


def _name(folder: Path) -> str:
    """The folder's name, as far as Ollama allows it."""
    return re.sub(r"[^a-z0-9_.]+", "-", folder.resolve().name.lower())[:_LONGEST_NAME].strip("-.") or "model"


def _commands(name: str, modelfile: str) -> list[list[str]]:
    return [["ollama", "create", name, "-f", modelfile], ["ollama", "run", name]]


def _admit(source: ModelFile, dtype: ops.Dtype | None) -> ops.Dtype | None:
    dtype, vocabulary = GGUF.admit(source, dtype), require_vocabulary(source)
    if vocabulary.can_chat and find_layout(vocabulary) is None:
        raise InputError(
            f"the chat template of {source.files[0]} does more than put fixed text between messages, so gabctl cannot "
            "write it for Ollama. Convert the model to a .gguf file: llama-server runs the template as it is."
        )
    return dtype


def _differences(source: ModelFile) -> list[str]:
    vocabulary, found = require_vocabulary(source), GGUF.differences(source)
    if vocabulary.can_chat and vocabulary.template.call_format:
        found.append("The Modelfile's template has no tools. llama-server runs the whole template.")
    if vocabulary.can_chat and trims(vocabulary):
        found.append("The Modelfile's template keeps white space round a message, which the model's own strips.")
    return found


def _modelfile(stored: StoredModel) -> str:
    vocabulary = stored.vocabulary
    assert vocabulary is not None
    chats = vocabulary.can_chat and not vocabulary.template.improvised and stored.provenance.tuned_to_chat is not False
    template = go_template(vocabulary, may_think=may_think(stored)) if chats else PLAIN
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
