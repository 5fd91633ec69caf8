"""Changing a run's folder, which one process may do at a time."""

import logging
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from gabctl.errors import InputError
from gabctl.files import sync_folder, write_whole
from gabctl.runs.folder import MODEL_FILE, VERSION, Identity, Run, read_versioned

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
    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process ends, however that happens."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.folder / ".lock", blocking=False).acquire()
        except Timeout:
            raise InputError(f"another process is training {self.folder}. Stop it, or choose another -o.") from None
        with held:
            yield

    def _entries(self) -> list[Path]:
        """What training wrote. Moved in this order, what stays behind is a sound run at every moment."""
        entries = self.model, self.checkpoint_folder, self.metrics.path, self.recipe_file, self.identity_file
        return [entry for entry in entries if entry.exists()]

    def has_trained(self) -> bool:
        """Whether the folder holds any work. One that holds another's files under a run's names is refused."""
        if not self.identity_file.exists() and (entries := self._entries()):
            raise InputError(
                f"{self.folder} is not a run, and training would replace its {entries[0].name}. Choose another -o."
            )
        return self.model.exists() or self.checkpoint_folder.exists() or self.metrics.size > 0

    def write_record(self, recipe: str, identity: Identity) -> None:
        for path, content in (self.identity_file, msgspec.json.encode(identity)), (self.recipe_file, recipe.encode()):
            with write_whole(path) as file:
                file.write(content)

    def move_aside(self) -> Path:
        """Move the run's files into a new folder beside this one. Other files stay."""
        folder = self.folder.resolve()
        aside = next(path for n in count(1) if not (path := folder.with_name(f"{folder.name}.old-{n}")).exists())
        aside.mkdir()
        for entry in self._entries():
            shutil.move(entry, aside)
        sync_folder(aside)
        return aside

    def reopen(self, step: int) -> Path:
        """Make a finished run unfinished, and return where its model went."""
        return self.model.replace(self.checkpoint_folder / f"final-{step}.safetensors")

    def remove_partial_files(self) -> None:
        """What a killed process was writing."""
        for path in [*self.folder.glob(".*.partial"), *self.checkpoint_folder.glob(".*.partial")]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    @contextmanager
    def new_checkpoint(self, step: int, keep: int) -> Iterator[Path]:
        """A folder for a model and a state file. It appears whole or not at all, and then the newest `keep` stay."""
        folder = self.checkpoint(step)
        partial = folder.with_name(f".{folder.name}.partial")
        try:
            self.metrics.sync()
            yield partial
            with write_whole(partial / _MANIFEST) as file:
                file.write(msgspec.json.encode(_Manifest(VERSION, _checksums(partial))))
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        sync_folder(self.checkpoint_folder)
        sync_folder(self.folder)
        for old in self.checkpoints()[:-keep]:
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
