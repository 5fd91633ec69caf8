"""The device, memory, instruction sets and threads that gabctl would use here."""

import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx

from gabctl import __version__, ops, threads
from gabctl.installing import pip_command
lazy from gabctl import jit  # Numba is slow to import, and a GPU run does not need it

# The ones that the kernels use where they find them, by LLVM's names.
_INSTRUCTION_SETS = ("avx2", "fma", "avx512f", "avx512vnni", "avx512bf16", "avxvnni", "neon", "dotprod")
_HEADERS = "nvidia-cuda-runtime-cu12"  # MLX's CUDA 12 build compiles with them, and does not ask for them
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"


def processor_name() -> str:
    return str(mx.device_info(mx.cpu).get("device_name") or platform.machine())


def describe_machine() -> dict[str, Any]:
    device = mx.device_info()
    features = jit.target()[2].split(",")
    return {
        "gabctl": f"{__version__} (Python {platform.python_version()}, MLX {version('mlx')}, Numba {version('numba')})",
        "system": f"{platform.system()} {platform.machine()}",
        "device": ops.current_device(),
        "device_name": str(device.get("device_name", "unknown")),
        "device_memory": device.get("total_memory") or device.get("memory_size"),
        "memory": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "instruction_sets": [name for name in _INSTRUCTION_SETS if f"+{name}" in features],
        "threads": threads.count(),
        "kernel_cache": str(jit.cache_folder()),
    }


def gpu_advice(root: Path = Path("/")) -> str | None:
    """What to do about an NVIDIA card that MLX cannot use. None if there is no card, or if it works."""
    if ops.gpu_available():
        return None
    if (root / "dev/nvidiactl").exists() or (root / "usr/lib/wsl/lib/libcuda.so").exists():
        remove, add = (
            pip_command("uninstall", "mlx-cpu"),
            pip_command("install", f"mlx[cuda12]=={version('mlx')}", _HEADERS),
        )
        # The CPU and CUDA builds install the same library file, so one has to go first.
        return (
            "there is an NVIDIA card here, but this build of MLX cannot use it. Replace the build:\n"
            f"  {remove} && {add}\n"
            "If you have done that, check that `nvidia-smi` shows the card and that CUDA_VISIBLE_DEVICES allows it."
        )
    for card in root.glob("sys/bus/pci/devices/*"):
        if (card / "vendor").read_text().strip() == _NVIDIA_VENDOR and (card / "class").read_text().startswith(
            _DISPLAY_CLASS
        ):
            return (
                "there is an NVIDIA card here, but no driver for it. Install NVIDIA's driver (for a container, start "
                "it with --gpus all), then run `gabctl doctor` again."
            )
    return None
