"""The loss on DATA, or on what a run held out."""

import shlex
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from gabctl.cli import output
from gabctl.data import Document, Reading, is_shard_folder, open_shards, read_documents
from gabctl.errors import GabError, InputError
from gabctl.formats import LoadedModel
from gabctl.infer.estimates import Ratio
from gabctl.infer.scoring import held_out, score_documents, token_sizes
from gabctl.runs.folder import Run

_READ_AHEAD_TOKENS = 1 << 24


def data_of_run(model: Path) -> list[str]:
    if (run := Run.of(model)) is None:
        raise InputError(f"{model} is not in a run, so it has no held-out split. Name the data: gabctl eval DATA")
    folders = run.data()
    if missing := [folder for folder in folders if not folder.exists()]:
        raise InputError(f"{missing[0]}, which {run.folder} was trained on, is gone. Name the data: gabctl eval DATA")
    identity = run.identity() if run.identity_file.exists() else None
    for folder in folders:
        if identity and open_shards(folder).fingerprint not in identity.data:
            raise InputError(
                f"{folder} has changed since {run.folder} was trained on it, so its held-out split may hold training text. "
                f"To score it anyway, name it: gabctl eval {shlex.quote(str(folder))}"
            )
    return [str(folder) for folder in folders]


def score_text(model: LoadedModel, data: list[str], reading: Reading, stride: int | None) -> dict[str, Ratio]:
    folders = [open_shards(source) for source in data if is_shard_folder(source)]
    for shards in folders:
        shards.require_vocabulary(model.vocabulary, model.path)
        if reading.chat and not shards.chat:
            raise InputError(f"{shards.path} holds plain text, which has no replies to score. Leave out --chat.")
    if len(folders) == len(data) and not any(shards.val.tokens for shards in folders):
        raise GabError(f"{data[0]} holds nothing out, so there is nothing to score. Name other text: gabctl eval DATA")
    documents: Iterable[Document] = chain.from_iterable(map(held_out, folders))
    total: int | None = sum(shards.val.scored_tokens for shards in folders)
    if files := [source for source in data if not is_shard_folder(source)]:
        documents, total = _counted(chain(documents, read_documents(files, model.vocabulary, reading)))
    sizes = token_sizes(model.vocabulary, markers=not (folders or reading.chat))
    with output.progress("Scoring", total, "tokens") as advance:
        return score_documents(model.transformer, documents, sizes, stride=stride, advance=advance)._asdict()


def _counted(documents: Iterable[Document]) -> tuple[Iterable[Document], int | None]:
    """Read ahead, so that the progress bar has a total and a bad record shows before hours of scoring."""
    rest, ahead, tokens, scored = iter(documents), [], 0, 0
    for document in rest:
        ahead.append(document)
        tokens += len(document.ids)
        scored += len(document.ids) - 1 if document.scored is None else int(document.scored.sum())
        if tokens > _READ_AHEAD_TOKENS:
            return chain(ahead, rest), None
    return ahead, scored
