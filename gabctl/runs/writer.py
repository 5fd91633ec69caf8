"""Changing a run's folder, which one process may do at a time."""

import fcntl
import logging
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

import msgspec

from gabctl.errors import GabError, InputError
from gabctl.files import check_link, partial_output, remove_abandoned, sync_file, sync_folder, write_whole
from gabctl.runs.folder import MODEL_FILE, VERSION, Identity, Run, read_versioned
from gabctl.runs.metrics import Metrics

log = logging.getLogger(__name__)

STATE_FILE, _MANIFEST = "state.safetensors", "checksums.json"
_READ_BYTES = 2**22


class _Manifest(msgspec.Struct):
    version: int
    crc32: dict[str, int]


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while piece := file.read(_READ_BYTES):
            checksum = zlib.crc32(piece, checksum)
    return checksum


def _checksums(checkpoint: Path) -> dict[str, int]:
    return {name: _file_checksum(checkpoint / name) for name in (MODEL_FILE, STATE_FILE)}


def _damage(checkpoint: Path) -> str | None:
    try:
        listed = read_versioned(checkpoint / _MANIFEST, _Manifest).crc32
        changed = [name for name, checksum in _checksums(checkpoint).items() if checksum != listed.get(name)]
    except msgspec.DecodeError:
        return f"{_MANIFEST} cannot be read"
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    return f"{changed[0]} does not match its checksum" if changed else None


class RunWriter(Run):
    """The folder may be deleted under a suspended process, and another run started in its place. So nothing is written
    by its final name: it goes to an open file, or to a hidden one that is renamed while the lock is still this one's.
    """

    _lock: BinaryIO
    _metrics_file: BinaryIO

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process ends, however that happens."""
        check_link(self.folder)
        created = [folder for folder in (self.folder, *self.folder.parents) if not folder.exists()]
        self.folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as self._open_files:
            self._lock = self._open_files.enter_context((self.folder / ".lock").open("ab"))
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another process is training {self.folder}. Stop it, or choose another -o.") from None
            try:
                yield
            finally:
                if self._holds_lock():
                    with suppress(OSError, InputError):
                        self._tidy(created)

    def _tidy(self, created: list[Path]) -> None:
        """Remove the shards that were made for a refused or replaced job, and the folders of a run that never began."""
        in_use = [path.resolve() for path in self.data()] if self.identity_file.exists() and self.has_shards() else []
        for path in self.folder.iterdir():
            if re.fullmatch(r"shards-[0-9a-f]{16}", path.name) and path.resolve() not in in_use:
                shutil.rmtree(path)
        if not self.identity_file.exists():
            Path(self._lock.name).unlink()
            for folder in created:
                folder.rmdir()

    def _holds_lock(self) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.fstat(self._lock.fileno()), Path(self._lock.name).stat())
        return False

    def require_lock(self) -> None:
        if not self._holds_lock():
            raise GabError(
                f"{self.folder} was deleted, moved or replaced while this process was training it, so it has stopped"
                " and left that place alone. If you moved the run, resume it with -o and its new name."
            )

    @contextmanager
    def publishing(self, path: Path) -> Iterator[Path]:
        """A hidden name for a file or folder, which takes the place of `path` once it is whole."""
        self.require_lock()
        with partial_output(path, path.parent, is_folder=True) as hidden:
            yield hidden / path.name
            self.require_lock()
            (hidden / path.name).replace(path)
        sync_folder(path.parent)

    def _entries(self) -> list[Path]:
        """What training wrote. Moved in this order, what stays behind is a sound run at every moment."""
        entries = self.model, self.checkpoint_folder, self.metrics.path, self.recipe_file, self.identity_file
        records = self.held_out, self.tensorboard, self.samples, self.reference
        return [entry for entry in (*records, *entries) if entry.exists()]

    def has_trained(self) -> bool:
        """Whether the folder holds any work. One that holds another's files under a run's names is refused."""
        if not self.identity_file.exists() and (entries := self._entries()):
            raise InputError(
                f"{self.folder} is not a run, and training would replace its {entries[0].name}. Choose another -o."
            )
        return self.model.exists() or self.checkpoint_folder.exists() or self.metrics.size > 0

    def begin(self, recipe: str, identity: Identity, step: int) -> None:
        """Record what is trained, and drop the metrics from `step` on, which are about to be written again."""
        for path, content in (self.identity_file, msgspec.json.encode(identity)), (self.recipe_file, recipe.encode()):
            with self.publishing(path) as partial, write_whole(partial) as file:
                file.write(content)
        self._metrics_file = self._open_files.enter_context(self.metrics.path.open("ab"))
        self._metrics_file.truncate(self.metrics.end_before(step))

    def append_metrics(self, metrics: Metrics) -> None:
        self.require_lock()
        self._metrics_file.write(msgspec.json.encode(metrics) + b"\n")  # a number that is not finite becomes null
        self._metrics_file.flush()

    def move_aside(self) -> Path:
        """Move the run's files into a new folder beside this one. Other files stay."""
        self.require_lock()
        folder = self.folder.resolve()
        aside = next(path for n in count(1) if not (path := folder.with_name(f"{folder.name}.old-{n}")).exists())
        aside.mkdir()
        with suppress(InputError, FileNotFoundError):
            if key := self.identity().shards:  # copied, because the new run may be using them too
                shutil.copytree(self.shards(key), Run(aside).shards(key))
        for entry in self._entries():
            shutil.move(entry, aside)
        sync_folder(aside)
        return aside

    def reopen(self, step: int) -> Path:
        """Make a finished run unfinished, and return where its model went."""
        self.require_lock()
        return self.model.replace(self.checkpoint_folder / f"final-{step}.safetensors")

    def remove_partial_files(self) -> None:
        """What a killed process was writing."""
        remove_abandoned(self.folder)  # not by name, since a live `convert` may be writing here too
        for path in self.checkpoint_folder.glob(".*.partial"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    @contextmanager
    def new_checkpoint(self, step: int, keep: int) -> Iterator[Path]:
        """A folder for a model and a state file. It appears whole or not at all, and then the newest `keep` stay."""
        sync_file(self._metrics_file.fileno())
        with self.publishing(self.checkpoint(step)) as partial:
            yield partial
            with write_whole(partial / _MANIFEST) as file:
                file.write(msgspec.json.encode(_Manifest(VERSION, _checksums(partial))))
        sync_folder(self.folder)
        for old in self.checkpoints()[:-keep]:
            self.require_lock()
            shutil.rmtree(old.rename(old.with_name(f".{old.name}.partial")))  # renamed, so it is never half there

    def newest_sound_checkpoint(self) -> Path:
        """Damaged ones after it are renamed."""
        damaged = {}
        for checkpoint in reversed(self.checkpoints()):
            if cause := _damage(checkpoint):
                damaged[checkpoint] = cause
                continue
            for path, cause in damaged.items():
                aside = path.with_name(f"damaged-{path.name}")
                shutil.rmtree(aside, ignore_errors=True)
                path.rename(aside)
                log.warning(
                    f"{path} is damaged ({cause}), so it is now {aside.name}. Falling back to {checkpoint.name}."
                )
            return checkpoint
        causes = "".join(f" {path.name} is damaged ({cause})." for path, cause in damaged.items())
        raise InputError(
            f"{self.folder} has no sound checkpoint to go on from.{causes}\n"
            "Restore one from a copy, or pass --restart to move the run aside and start again."
        )
