"""The peers at each setting that might be their best. A peer's library is imported only in its own process.

Programs that pip cannot install are found through the environment:

- `GABCTL_BENCH_IK`: the folder that holds ik_llama.cpp's llama-bench and llama-batched-bench.
- `GABCTL_BENCH_IK_AVX2` and `GABCTL_BENCH_LLAMA_AVX2`: the same programs, and llama-cpp-python's `lib` folder, built
  for AVX2 alone. Only a processor that has more than AVX2 needs them.
"""

import os
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks import ik_llama, llama
from benchmarks.harness import CACHE, Contender, Measure
from benchmarks.open_models import OpenModel
lazy from gabctl.checkup import describe_machine

AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "TORCHINDUCTOR_CACHE_DIR": str(CACHE / "inductor-avx2"),  # its entries do not record their vector width
}
PYTORCH = {
    "TORCHINDUCTOR_CACHE_DIR": str(CACHE / "inductor"),
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a pool of compilers would sit in memory through the rounds
    # By default glibc hands each large tensor back to the system, and the page faults cost PyTorch a third of a step.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**36),
}
# By workload, which is a function's name in both engines' modules.
_LLAMA_FLAGS = {
    "alone": (llama.Flags(micro_batch=128), llama.Flags(flash=False)),
    "deep": (llama.Flags(), llama.Flags(flash=False), llama.Flags(cache="q8_0")),
    "together": (llama.Flags(), llama.Flags(flash=False), llama.Flags(unified=False)),
}
_IK_FLAGS = {
    "alone": ("-rtr 1 -fa 1 -ub 128", "-rtr 1 -fa 1", "-rtr 0 -fa 1"),
    "deep": ("-rtr 1 -fa 1 -ctk q8_0 -ctv q8_0",),  # every round reads 4,000 tokens, so only its best cache runs
    "together": ("-rtr -fa on", "-rtr -fa off"),
}


def has_more_than_avx2() -> bool:
    return bool({"avx512f", "avxvnni"} & set(describe_machine()["instruction_sets"]))


def best_precision() -> str:
    """PyTorch's on this CPU: bf16 is about twice float32's speed with instructions for it, and a fraction without."""
    return "bf16" if {"avx512bf16", "bf16"} & set(describe_machine()["instruction_sets"]) else "f32"


def not_installed(package: str) -> str:
    return "" if find_spec(package) else f"{package} is left out, because it is not installed."


def _prepare(function: str, *arguments: object) -> Measure:
    return pkgutil.resolve_name(f"benchmarks.{function}")(*arguments)


def pytorch(name: str, function: str, *arguments: object, environment: Mapping[str, str] | None = None) -> Contender:
    """A function of `benchmarks.pytorch`."""
    prepare = partial(_prepare, f"pytorch:{function}", *arguments)
    return Contender(name, prepare, {**PYTORCH, **(environment or {})})


def pytorch_both_ways(
    name: str, function: str, *arguments: object, environment: Mapping[str, str] | None = None
) -> Sequence[Contender]:
    return [
        pytorch(f"PyTorch {name} eager", function, *arguments, False, environment=environment),
        pytorch(f"PyTorch {name} compiled", function, *arguments, True, environment=environment),
    ]


def _folder(variable: str, peer: str, *files: str) -> tuple[Path, str]:
    """The folder that a variable names, and why it will not do, if it will not."""
    folder = Path(os.environ.get(variable, ""))
    if variable in os.environ and all(any(folder.glob(file)) for file in files):
        return folder, ""
    return folder, f"{peer} is left out. Build it, and set {variable} to the folder with {' and '.join(files)}."


def _llama(workload: Callable[..., Measure], model: OpenModel, kind: str, flags: llama.Flags) -> Measure:
    return workload(model.gguf(kind), model.text_ids(), flags)


def _ik(workload: Callable[..., Measure], folder: Path, model: OpenModel, kind: str, flags: str) -> Measure:
    return workload(folder, model.gguf(kind), flags.split())


def engines(workload: str, model: OpenModel, kind: str, *, avx2: bool = False) -> list[Contender]:
    """llama.cpp and ik_llama.cpp, on the model rounded to one of their types."""
    held = " for AVX2" * avx2
    programs, no_ik = _folder("GABCTL_BENCH_IK" + "_AVX2" * avx2, f"ik_llama.cpp{held}", *ik_llama.PROGRAMS)
    environment, no_llama = {}, ""
    if avx2:
        libraries, no_llama = _folder("GABCTL_BENCH_LLAMA_AVX2", f"llama.cpp{held}", "libllama.*")
        environment = {"LLAMA_CPP_LIB_PATH": str(libraries)}
    in_llama, in_ik = (
        partial(_llama, getattr(llama, workload), model, kind),
        partial(_ik, getattr(ik_llama, workload), programs, model, kind),
    )
    return [
        *(
            Contender(f"llama.cpp {kind}, {flags}", partial(in_llama, flags), environment, no_llama)
            for flags in _LLAMA_FLAGS[workload]
        ),
        *(
            Contender(f"ik_llama.cpp {kind}, {flags}", partial(in_ik, flags), absent=no_ik)
            for flags in _IK_FLAGS[workload]
        ),
    ]


MEMORY = Contender("reading memory", partial(_prepare, "bandwidth:reading"))
