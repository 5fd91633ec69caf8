"""Choosing the device, and with it whether an operation runs its MLX definition or its CPU kernel."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from importlib import import_module
from typing import Literal, get_args

import mlx.core as mx

from gabctl.errors import InputError

type Device = Literal["auto", "cpu", "gpu"]

_definitions_forced = os.environ.get("GABCTL_OPS") == "mlx"


def gpu_available() -> bool:
    return mx.is_available(mx.Device(mx.gpu))


def use_device(device: Device) -> str:
    """Run everything from here on there, and say where that is: `cpu` or `gpu`. `auto` defers to `GABCTL_DEVICE`."""
    wanted = (os.environ.get("GABCTL_DEVICE") or device) if device == "auto" else device
    if wanted not in get_args(Device.__value__):
        raise InputError(f"GABCTL_DEVICE is {wanted!r}. Set it to auto, cpu or gpu.")
    if wanted == "gpu" and not gpu_available():
        raise InputError("MLX finds no GPU here. Run `gabctl doctor` to see why, or pass --device cpu.")
    mx.set_default_device(mx.Device(mx.gpu if wanted != "cpu" and gpu_available() else mx.cpu))
    limit_buffer_cache()
    return current_device()


def limit_buffer_cache(share: float = 0.25) -> None:
    """MLX keeps freed buffers for reuse, and prompts of ever new lengths would fill a Mac's memory with them."""
    if working_set := mx.device_info().get("max_recommended_working_set_size"):
        mx.set_cache_limit(int(share * int(working_set)))


def current_device() -> str:
    return "gpu" if mx.default_device().type == mx.gpu else "cpu"


def kernels_run() -> bool:
    return not _definitions_forced and current_device() == "cpu"


@contextmanager
def use_definitions(forced: bool = True) -> Iterator[None]:
    """Run the MLX definitions even on a CPU, as `GABCTL_OPS=mlx` does. It is slow, and meant for checking."""
    global _definitions_forced
    before, _definitions_forced = _definitions_forced, forced
    try:
        yield
    finally:
        _definitions_forced = before


def operation[**Parameters, Result](definition: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Mark a definition in `definitions/X.py` whose place on a CPU is taken by its namesake in `cpu/X.py`."""
    module = definition.__module__.replace(".definitions.", ".cpu.")

    @wraps(definition)
    def dispatch(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        function = getattr(import_module(module), definition.__name__) if kernels_run() else definition
        return function(*args, **kwargs)

    return dispatch
