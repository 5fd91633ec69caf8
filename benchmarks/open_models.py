"""Models that every engine can run, and their files. Each file is made on first use, as a user would make it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.corpora import prose
from benchmarks.harness import CACHE, GABCTL, run_command
from benchmarks.models import random_weights
from gabctl.model import ModelConfig
from gabctl.model.families import preset
lazy from benchmarks import llama
lazy from gabctl.formats import StoredModel, find_model, find_vocabulary, write_safetensors
lazy from gabctl.tokenizer import Vocabulary

_FOLDER = CACHE / "open-models"


@dataclass(frozen=True)
class OpenModel:
    name: str  # in the names of rows and files
    title: str
    repository: str
    shape: ModelConfig | None = None  # for random weights, with only the repository's tokenizer

    def folder(self) -> Path:
        """The repository, downloaded."""
        return find_model(self.repository).parent

    def vocabulary(self) -> Vocabulary:
        return find_vocabulary(self.folder() / "tokenizer.json")

    def path(self, suffix: str) -> Path:
        _FOLDER.mkdir(parents=True, exist_ok=True)
        return _FOLDER / f"{self.name}-{suffix}"

    def original(self) -> Path:
        if self.shape is None:
            return find_model(self.repository)
        if not (path := self.path("bf16.safetensors")).exists():
            write_safetensors(path, StoredModel(self.shape, random_weights(self.shape, "bf16"), self.vocabulary()))
        return path

    def _converted(self, suffix: str, *options: str) -> Path:
        if not (path := self.path(suffix)).exists():
            run_command(*GABCTL, "convert", self.original(), path, *options)
        return path

    def rounded(self, dtype: str) -> Path:
        return self._converted(f"{dtype}.safetensors", "--dtype", dtype)

    def gguf(self, kind: str) -> Path:
        """Rounded to one of llama.cpp's types, such as Q4_K_M, by llama.cpp itself."""
        if not (path := self.path(f"{kind}.gguf")).exists():
            llama.quantize(self._converted("bf16.gguf", "--dtype", "bf16"), path, kind)
        return path

    def text_ids(self) -> np.ndarray:
        """The int32 ids of the prose that every engine reads."""
        if not (path := self.path("prose.npy")).exists():
            np.save(path, self.vocabulary().encode(prose().read_text("utf-8")).astype(np.int32))
        return np.load(path)


SMOLLM2_135M = OpenModel("135m", "SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
SMOLLM2_360M = OpenModel("360m", "SmolLM2-360M", "HuggingFaceTB/SmolLM2-360M-Instruct")
GRANITE = OpenModel("granite", "Granite", "ibm-granite/granite-3.1-1b-a400m-instruct")
TRAINED = SMOLLM2_135M, SMOLLM2_360M, GRANITE

_SIZES = {"vocab": 49_152, "dim": 640, "layers": 9, "heads": 10, "kv_heads": 2, "hidden": 1088, "context": 2048}
UNTUNED = OpenModel(
    "untuned",
    "A Mixtral of a shape that nothing is tuned on",
    SMOLLM2_135M.repository,
    preset("mixtral", **_SIZES, experts=12, experts_per_token=3),
)
