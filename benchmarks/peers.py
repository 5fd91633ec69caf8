"""The peers at each setting that might be their best. A peer's library is imported only in its own process."""

from collections.abc import Mapping, Sequence
from functools import partial
from importlib import import_module

from benchmarks.harness import CACHE, Contender, Measure

_PYTORCH_ENVIRONMENT = {
    "TORCHINDUCTOR_CACHE_DIR": str(CACHE / "inductor"),
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a pool of compilers would sit in memory through the rounds
    # By default glibc hands each large tensor back to the system, and the page faults cost PyTorch a third of a step.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**36),
}


def _prepare(module: str, function: str, *arguments: object) -> Measure:
    return getattr(import_module(f"benchmarks.{module}"), function)(*arguments)


def pytorch(name: str, function: str, *arguments: object, environment: Mapping[str, str] | None = None) -> Contender:
    """A function of `benchmarks.pytorch`."""
    return Contender(
        name, partial(_prepare, "pytorch", function, *arguments), {**_PYTORCH_ENVIRONMENT, **(environment or {})}
    )


def pytorch_both_ways(
    name: str, function: str, *arguments: object, environment: Mapping[str, str] | None = None
) -> Sequence[Contender]:
    return [
        pytorch(f"PyTorch {name} eager", function, *arguments, False, environment=environment),
        pytorch(f"PyTorch {name} compiled", function, *arguments, True, environment=environment),
    ]


def llama_cpp(*arguments: object) -> Sequence[Contender]:
    """`benchmarks.llama.running`, with flash attention and without."""
    return [
        Contender("llama.cpp plain", partial(_prepare, "llama", "running", *arguments, False)),
        Contender("llama.cpp flash", partial(_prepare, "llama", "running", *arguments, True)),
    ]


MEMORY = Contender("reading memory", partial(_prepare, "bandwidth", "reading"))
