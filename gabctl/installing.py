"""Commands, for a message, that change the packages of the very environment that gabctl runs in."""

import shlex
import sys
from importlib.metadata import requires
from importlib.util import find_spec


def pip_command(verb: str, *packages: str) -> str:
    """An environment that uv made has no pip of its own."""
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", verb, *packages])
    return shlex.join(["uv", "pip", verb, "--python", sys.executable, *packages])


def extra_command(extra: str) -> str:
    """It names the extra's own packages, because the name `gabctl` in a package index is not this project."""
    parts = (requirement.partition(";") for requirement in requires("gabctl") or [])
    wanted = f"extra == '{extra}'"
    return pip_command("install", *(package for package, _, marker in parts if wanted in marker.replace('"', "'")))
