"""Compiling Python with Numba, and keeping the machine code for the next run.

Numba's own disk cache misses an edit to a function in another file, can cross the entries of two processes, and
raises on a cut-off file. Here an entry is one checksummed file, renamed into place and named by a hash of all that
its code depends on, so a stale, damaged or unwritable cache costs a compilation and nothing else.

That takes private names of Numba's, all in this file, which is why `pyproject.toml` bounds its version.
"""

import hashlib
import logging
import os
import pickle
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.extending import register_jitable

from gabctl.files import write_whole

log = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent.parent
_IMPORT = re.compile(r"^from (gabctl[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_DIGEST_BYTES = hashlib.sha256().digest_size
_KEEP_SECONDS = 30 * 24 * 3600

# LLVM does not list Arm's dot-product instructions among a processor's features, on Linux or macOS. NumPy finds them.
_SIMD = np.show_config("dicts")["SIMD Extensions"]
if numba.config.CPU_FEATURES is None and "ASIMDDP" in _SIMD.get("baseline", []) + _SIMD.get("found", []):
    numba.config.CPU_FEATURES = f"{get_host_cpu_features()},+dotprod".lstrip(",")


def cache_folder() -> Path:
    """Where compiled code is kept: `GABCTL_CACHE`, or `gabctl` in the user's cache folder."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 - Path.home() can raise
    return Path(os.environ.get("GABCTL_CACHE") or Path(home, "gabctl")) / "kernels"


@cache
def target() -> tuple[str, str, str]:
    """The triple, processor and instruction-set features that Numba compiles for."""
    return cpu_target.target_context.codegen().magic_tuple()


@cache
def _read_module(path: Path) -> tuple[bytes, list[Path]]:
    """A source file, and the gabctl modules that it imports at its top level. This one's hold no compiled code."""
    source = path.read_bytes()
    names = [
        name
        for package, members in _IMPORT.findall(source.decode())
        for name in (package, *(f"{package}.{member}" for member in re.findall(r"\w+", members)))
    ]
    paths = (_SOURCES / f"{name.replace('.', '/')}.py" for name in names)
    return source, [] if path == Path(__file__) else [path for path in paths if path.is_file()]


@cache
def _fingerprint(module: Path) -> str:
    """A hash of the compiler, its target, a module and every gabctl module that it draws on."""
    digest = hashlib.sha256(repr((numba.__version__, llvmlite.__version__, sys.version, target())).encode())
    modules = [module]
    for path in modules:
        source, imported = _read_module(path)
        digest.update(source)
        modules += [other for other in dict.fromkeys(imported) if other not in modules]
    return digest.hexdigest()


@cache
def _announce() -> None:
    log.info("Compiling kernels for this processor. They are kept, so later runs start at once.")
    with suppress(OSError):
        for entry in cache_folder().iterdir():
            if time.time() - entry.stat().st_atime > _KEEP_SECONDS:
                entry.unlink()


class _DiskCache(NullCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # Now, and not at the first call: by then an upgrade may have replaced the sources that were imported.
        self._fingerprint = _fingerprint(Path(function.__code__.co_filename))

    def _entry(self, signature: Any) -> Path:
        name = self._function.__qualname__
        key = f"{self._fingerprint} {name} {signature}"
        return cache_folder() / f"{self._function.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # all that stored code needs. Numba's implementations are slow to import
        with suppress(OSError):
            stored = self._entry(signature).read_bytes()
            checksum, payload = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
            if hashlib.sha256(payload).digest() == checksum:
                return CompileResult._rebuild(context, *pickle.loads(payload))
        _announce()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:
            raise TypeError(f"{self._function.__qualname__} uses a large global array; pass it as an argument")
        payload = serialize.dumps(compiled._reduce())
        with suppress(OSError), write_whole(self._entry(signature), sync=False) as file:
            file.write(hashlib.sha256(payload).digest() + payload)


def compiled(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`numba.njit` that releases the GIL and keeps its result on disk. Takes njit's options.

    A function made by a factory is told from its siblings by the `repr` of the values that it closes over.
    """
    if function is None:
        return lambda function: compiled(function, **options)
    if function.__closure__:
        variant = repr([cell.cell_contents for cell in function.__closure__])
        function.__qualname__ += "_" + hashlib.sha256(variant.encode()).hexdigest()[:12]
    dispatcher = numba.njit(function, **{"nogil": True, "error_model": "numpy", **options})
    dispatcher._cache = _DiskCache(function)
    return dispatcher


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """A helper that is compiled into each compiled function that calls it. Python can still call it too."""
    return register_jitable(error_model="numpy", forceinline=True)(function)


def entry_point(function: Any, signature: tuple[Any, ...]) -> int:
    """The address of a `compiled` function's machine code for these argument types."""
    function.compile(signature)
    result = function.overloads[signature]
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
