"""Writing a grown or pruned model."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gabctl import ops
from gabctl.errors import InputError
from gabctl.files import check_output
from gabctl.formats import ModelFile, Provenance, StoredModel, open_model_file, write_safetensors
from gabctl.formats.converter import is_there
from gabctl.formats.model_file import WriteOptions
from gabctl.formats.provenance import tuned_to_chat
from gabctl.model import ModelConfig
from gabctl.progress import ShowProgress

log = logging.getLogger(__name__)


class Destination:
    """A file for a model that is yet to be made from `source`. A wrong one is refused before the work."""

    def __init__(self, path: Path, source: ModelFile, config: ModelConfig, data: list[str], *, force: bool) -> None:
        self._path, self._source, self._force = path, source, force
        if path.suffix.lower() != ".safetensors" or path.is_dir():
            raise InputError(f"{path} must be a file that ends in .safetensors. `gabctl convert` makes other formats.")
        same_shape = False
        with suppress(InputError):
            same_shape = path.is_file() and open_model_file(path).config == config
        check_output(path, force=force or same_shape, inputs=[*source.files, *map(Path, data)])
        if same_shape and not force:
            log.info(f"{path} exists, so the result is only compared with it. To replace it, stop and pass --force.")

    def write(self, model: StoredModel, dtype: ops.Dtype | None, progress: ShowProgress) -> bool:
        """False if it is there already. The source's recipe and scores stay behind: they describe another model."""
        model = replace(model, provenance=Provenance(tuned_to_chat=tuned_to_chat(self._source)), calibration="")
        if (
            not self._force
            and self._path.is_file()
            and is_there(self._path, model, WriteOptions(dtype, progress=progress))
        ):
            return False
        check_output(self._path, force=self._force)
        write_safetensors(self._path, model, dtype, sync=False, progress=progress)
        return True
