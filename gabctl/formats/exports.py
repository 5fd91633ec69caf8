"""What the exports to other programs have in common."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from gabctl.errors import InputError
from gabctl.files import partial_output
from gabctl.formats.model_file import ModelFile, StoredModel
from gabctl.formats.provenance import tuned_to_chat
from gabctl.tokenizer import Vocabulary
from gabctl.tokenizer.texts import fingerprint_of


def require_vocabulary(source: ModelFile) -> Vocabulary:
    if source.vocabulary is None:
        raise InputError(f"{source.files[0]} comes without a vocabulary, which the tokenizer needs. Pass -v VOCAB.")
    return source.vocabulary


def is_for_chat(model: ModelFile | StoredModel) -> bool:
    """False for a base model, which is only to continue text."""
    tuned = tuned_to_chat(model) if isinstance(model, ModelFile) else model.provenance.tuned_to_chat
    vocabulary = model.vocabulary
    return vocabulary is not None and vocabulary.can_chat and not vocabulary.template.improvised and tuned is not False


def as_argument(path: Path) -> str:
    """The path in a form that no program takes for an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def is_to_be_calibrated(stored: StoredModel) -> bool:
    return bool(stored.calibration) and stored.dtype != "q4"


def calibration_stamp(stored: StoredModel) -> str | None:
    """What a calibrated export is known by, since its weights could be compared only by calibrating again."""
    assert stored.vocabulary is not None
    parts = stored.calibration, stored.vocabulary.to_json(), stored.sampling, stored.origin
    return fingerprint_of(msgspec.json.encode(parts)) if stored.calibration else None


def has_mark(path: Path, mark: str) -> bool:
    """Whether a file is from one of gabctl's own exports, and so may be replaced."""
    return path.is_file() and mark.encode() in path.read_bytes()


def holds_texts(folder: Path, texts: Mapping[str, str]) -> bool:
    with suppress(OSError):
        return all((folder / name).read_bytes() == text.encode() for name, text in texts.items())
    return False


@contextmanager
def export_folder(folder: Path, texts: Mapping[str, str], files: Iterable[str]) -> Iterator[Path]:
    """A hidden folder with these texts, to add the weights to. Only if that succeeds does it become `folder`.

    In a folder that is there already, it replaces `files`, which are all that this kind of export can have.
    """
    with partial_output(folder, folder if folder.exists() else folder.parent, is_folder=True) as partial:
        for name, text in texts.items():
            (partial / name).write_bytes(text.encode())
        yield partial
        if not folder.exists():
            partial.rename(folder)
            return
        for name in files:
            if (partial / name).exists():
                (partial / name).replace(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
