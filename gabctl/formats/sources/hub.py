"""Models on the Hugging Face Hub. Only weights, configs and vocabularies are fetched, never a repository's code."""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

lazy from huggingface_hub import HfApi, constants, errors, hf_hub_download, snapshot_download, try_to_load_from_cache
lazy from huggingface_hub.errors import LocalEntryNotFoundError
lazy from huggingface_hub.utils import httpx, tqdm

from gabctl.errors import GabError, InputError
from gabctl.formats.families import screen_config
from gabctl.formats.flat import FLAT, published_config
from gabctl.formats.json_files import read_json
from gabctl.formats.registry import MODEL_SUFFIXES, format_of
from gabctl.formats.safetensors.model import INDEX_SUFFIX, shard_names
from gabctl.formats.sources.folder import choose_weights
from gabctl.formats.sources.repository import CARD, GENERATION_CONFIG
from gabctl.progress import ShowProgress
from gabctl.tokenizer import TOKENIZER_FILES

log = logging.getLogger(__name__)

GAB_1B_REPOSITORY = "gszauer/Gab1B"
NAME = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\w[\w./-]*))?(?::(?P<file>\w[\w.-]*))?", re.ASCII
)
_ANSWER_SECONDS = 10
_DAY_SECONDS = 24 * 3600


def _split(name: str) -> tuple[str, str, str | None]:
    """The repository, the revision, and the file if the name chooses one."""
    match = NAME.fullmatch(name)
    assert match is not None
    return match["repository"], match["revision"] or "main", match["file"]


def _choose(names: list[str], name: str, vocabulary_only: bool, get: Callable[[str], Path]) -> Path | None:
    if file := _split(name)[2]:
        return get(file) if file in names else None
    if vocabulary_only and (beside := [file for file in ("vocab.json", "tokenizer.json") if file in names]):
        return get(beside[0]).parent
    return choose_weights(names, name, get)


def cached(name: str, *, vocabulary_only: bool = False) -> Path | None:
    """What `fetch` would return, if the Hub's cache has it. No connection is made."""
    repository, revision, _ = _split(name)
    with suppress(LocalEntryNotFoundError):
        folder = Path(snapshot_download(repository, revision=revision, local_files_only=True, ignore_patterns="*"))
        return _choose([path.name for path in folder.iterdir()], name, vocabulary_only, folder.joinpath)
    return None


def _bar_class(advance: Callable[[int], None]) -> Any:
    """The client reports to a tqdm class; this one draws nothing and passes the bytes on."""

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

        def update(self, amount: Any = 1) -> None:
            advance(amount)

        def update_transfer(self, *args: Any, **options: Any) -> None:
            """Without these two, a Xet download opens a second bar and each byte counts twice."""

        set_transfer_postfix_str = update_transfer

    return Bar


def _screen(sizes: dict[str, int], name: str, get: Callable[[str], Path], vocabulary_only: bool) -> list[str]:
    """Refuse what gabctl cannot run before its weights are fetched. Returns the files that may be of use."""
    if "config.json" not in sizes:
        return list(sizes)
    try:
        spelling = screen_config(read_json(get("config.json")), f"config.json of {name} on the Hub")
    except InputError:
        # A published flat file needs no config, and a tokenizer may be of use without its model.
        flat = [file for file, size in sizes.items() if format_of(file) is FLAT and published_config(size)]
        if flat or (vocabulary_only and "tokenizer.json" in sizes):
            return [file for file in sizes if file in flat or not format_of(file)]
        raise
    if spelling.architecture and "tokenizer.json" not in sizes:
        raise InputError(f"{name} on the Hub has no tokenizer.json, and gabctl reads no other. Choose another model.")
    return list(sizes)


def _download(name: str, progress: ShowProgress, vocabulary_only: bool) -> Path:
    repository, revision, file_named = _split(name)
    info = HfApi().model_info(repository, revision=revision, files_metadata=True, timeout=_ANSWER_SECONDS)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or [] if "/" not in file.rfilename}
    fetched = []

    def get(file: str) -> Path:
        fetched.append(file)
        if isinstance(path := try_to_load_from_cache(repository, file, revision=info.sha), str):
            return Path(path)
        log.info(f"Downloading {file} from {repository}.")
        with progress(file, sizes.get(file, 0), "B") as advance:
            return Path(hf_hub_download(repository, file, revision=info.sha, tqdm_class=_bar_class(advance)))

    def get_with_companions(file: str) -> Path:
        described = [*TOKENIZER_FILES, GENERATION_CONFIG, CARD] if "tokenizer.json" in sizes else []
        for companion in "vocab.json", *described, f"{file}.json":
            if companion in sizes:
                get(companion)
        path = get(file)
        for shard in shard_names(path) if file.endswith(INDEX_SUFFIX) else []:
            get(shard)
        return path

    if file_named and not ((format := format_of(file_named)) and format.open):
        raise InputError(f"{name} names no model file: its name must end in one of {MODEL_SUFFIXES}.")
    path = _choose(_screen(sizes, name, get, vocabulary_only), name, vocabulary_only, get_with_companions)
    if path is None:
        found = ", ".join(file for file in sizes if format_of(file)) if file_named else ""
        cause = f"has no {file_named}, only {found}" if found else "holds no weights that gabctl reads"
        raise InputError(f"{repository} on the Hub {cause}. Check the name.")
    # This points the cache's branch at the commit. Done last, it leaves the old model usable if a download breaks.
    if try_to_load_from_cache(repository, fetched[-1], revision=revision) != str(get(fetched[-1])):
        hf_hub_download(repository, fetched[-1], revision=revision)
    return path


def fetch(name: str, progress: ShowProgress, *, vocabulary_only: bool = False) -> Path:
    """The weights of `owner/name[@revision][:file]` in the Hub's cache, with their config and vocabulary beside them.

    With `vocabulary_only` it is their folder, without the weights, unless only those hold the vocabulary.
    """
    # The client hands this setting to poll(), which overflows at 25 days. People set it higher to mean "for ever".
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _DAY_SECONDS)
    try:
        return _download(name, progress, vocabulary_only)
    except errors.HFValidationError:
        raise InputError(f"{name} is no file or folder here, and no valid Hub name. Check the spelling.") from None
    except (httpx.HTTPError, ConnectionError, RuntimeError, errors.LocalEntryNotFoundError) as error:
        # The middle two are how the client's Xet library fails.
        if path := cached(name, vocabulary_only=vocabulary_only):
            log.info(f"The Hub does not offer {name} now, so the cached copy is used.")
            return path
        if isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
            raise InputError(
                f"{name} is no file or folder here, and the Hub has no such model open to you. "
                "Check the spelling; for a private or gated one, run `hf auth login`."
            ) from None
        if isinstance(error, errors.OfflineModeIsEnabled):
            raise InputError(
                f"{name} is no file or folder here, and not in the Hub's cache. Unset HF_HUB_OFFLINE to download it."
            ) from None
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if isinstance(error, errors.HfHubHTTPError):
            cause = f"HTTP {error.response.status_code} {error.response.reason_phrase}"
        raise GabError(
            f"{name} is no file or folder here, and downloading it from the Hub failed ({cause}). "
            "Check the name and the connection, then try again."
        ) from None
