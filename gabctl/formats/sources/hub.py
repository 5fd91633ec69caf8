"""Models on the Hugging Face Hub. Only weights, configs and vocabularies are fetched, never a repository's code."""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from gabctl.errors import GabError, InputError
from gabctl.formats.families import parse_config
from gabctl.formats.json_files import read_json
from gabctl.formats.memory_maps import ProgressBar
from gabctl.formats.safetensors.model import INDEX_SUFFIX, shard_names
from gabctl.formats.sources.folder import choose_weights

log = logging.getLogger(__name__)

GAB_1B_REPOSITORY = "gszauer/Gab1B"
NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\w[\w./-]*))?", re.ASCII)
_ANSWER_SECONDS = 10


def _split(name: str) -> tuple[str, str]:
    repository, _, revision = name.partition("@")
    return repository, revision or "main"


def _wanted_file(names: list[str], name: str, vocabulary_only: bool) -> str | None:
    return "vocab.json" if vocabulary_only and "vocab.json" in names else choose_weights(names, name)


def cached(name: str, *, vocabulary_only: bool = False) -> Path | None:
    """The file that `fetch` would return, if the Hub's cache has it. No connection is made."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    repository, revision = _split(name)
    with suppress(LocalEntryNotFoundError):
        folder = Path(snapshot_download(repository, revision=revision, local_files_only=True, ignore_patterns="*"))
        if wanted := _wanted_file([path.name for path in folder.iterdir()], name, vocabulary_only):
            return folder / wanted
    return None


def _bar_class(advance: Callable[[int], None]) -> Any:
    """The client reports to a tqdm class; this one draws nothing and passes the bytes on."""
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

        def update(self, amount: Any = 1) -> None:
            advance(amount)

        def update_transfer(self, *args: Any, **options: Any) -> None:
            """Without these two, a Xet download opens a second bar and each byte counts twice."""

        set_transfer_postfix_str = update_transfer

    return Bar


def _download(name: str, progress: ProgressBar, vocabulary_only: bool) -> Path:
    from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache

    repository, revision = _split(name)
    info = HfApi().model_info(repository, revision=revision, files_metadata=True, timeout=_ANSWER_SECONDS)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or [] if "/" not in file.rfilename}

    def get(file: str) -> Path:
        if isinstance(path := try_to_load_from_cache(repository, file, revision=info.sha), str):
            return Path(path)
        log.info(f"Downloading {file} from {repository}.")
        with progress(file, sizes.get(file, 0), "B") as advance:
            return Path(hf_hub_download(repository, file, revision=info.sha, tqdm_class=_bar_class(advance)))

    if "config.json" in sizes:
        # Another architecture is refused before its weights are fetched.
        parse_config(read_json(get("config.json")), f"config.json of {name} on the Hub")
    wanted = _wanted_file(list(sizes), name, vocabulary_only)
    if wanted is None:
        raise InputError(f"{name} on the Hub holds no weights that gabctl reads. Check the name.")
    for companion in "vocab.json", f"{wanted}.json":
        if companion in sizes:
            get(companion)
    path = get(wanted)
    if wanted.endswith(INDEX_SUFFIX):
        for shard in shard_names(path):
            get(shard)
    # This points the cache's branch at the commit. Done last, it leaves the old model usable if a download breaks.
    hf_hub_download(repository, wanted, revision=revision)
    return path


def fetch(name: str, progress: ProgressBar, *, vocabulary_only: bool = False) -> Path:
    """The weights of `owner/name[@revision]` in the Hub's cache, with their config and vocabulary beside them."""
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx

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
