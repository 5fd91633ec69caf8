"""Starting workers on this machine, and joining those that a launcher started."""

import faulthandler
import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import mlx.core as mx

from gabctl import threads
from gabctl.errors import GabError
from gabctl.train.distributed.team import Team

log = logging.getLogger(__name__)

JOIN_SECONDS = 300
_LOCAL_JOIN_SECONDS = 50
_LEAVE_SECONDS = 10


def launcher_backend() -> str | None:
    """The back end that `mlx.launch`, `mpirun` or the user has set this process up for."""
    if hostfile := os.environ.get("MLX_HOSTFILE"):
        return "ring" if Path(hostfile).read_text().strip() else None  # mlx.launch leaves it empty for one host
    markers = {"NCCL_HOST_IP": "nccl", "MLX_JACCL_COORDINATOR": "jaccl", "OMPI_COMM_WORLD_SIZE": "mpi"}
    return next((backend for variable, backend in markers.items() if variable in os.environ), None)


def join(backend: str, seconds: float) -> Team:
    log.info(f"Waiting up to {seconds:g} s for the other workers.")
    # MLX waits for its peers without a limit and holds the GIL, so only faulthandler's own thread can end the wait.
    # All that it can write is a stack. A shell reads that, and gives the message in its place.
    message = (
        f"error: the other workers did not join within {seconds:g} s. Check that all of them were started and have not"
        " failed, and that each can reach the others' addresses and ports."
    )
    announcer = ["/bin/sh", "-c", 'read -r _ && echo "$0" >&2 && exec cat >/dev/null', message]
    with subprocess.Popen(announcer, stdin=subprocess.PIPE) as shell:
        assert shell.stdin
        faulthandler.dump_traceback_later(seconds, exit=True, file=shell.stdin)
        try:
            return Team(mx.distributed.init(strict=True, backend=backend), on_gpu=backend == "nccl")
        except (RuntimeError, ValueError) as error:
            raise GabError(f"the workers could not connect through MLX's {backend} back end: {error}") from None
        finally:
            faulthandler.cancel_dump_traceback_later()


def free_addresses(count: int) -> list[list[str]]:
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [[f"127.0.0.1:{listener.getsockname()[1]}"] for listener in listeners]


def _reap(follower: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        follower.wait(_LEAVE_SECONDS)
    follower.kill()
    follower.wait()


@contextmanager
def local_team(count: int, arguments: Sequence[str]) -> Iterator[Team]:
    """Lead `count` workers on this machine, which share its threads. The others run `gabctl ARGUMENTS`."""
    threads.use(max(1, threads.count() // count))
    command = [sys.executable, "-m", "gabctl", arguments[0], f"--threads={threads.count()}", *arguments[1:]]
    with ExitStack() as stack:
        hostfile = stack.enter_context(tempfile.NamedTemporaryFile("w", suffix=".json"))
        json.dump(free_addresses(count), hostfile)
        hostfile.flush()
        followers = []
        for rank in range(1, count):
            environment = os.environ | {"MLX_HOSTFILE": hostfile.name, "MLX_RANK": str(rank)}
            # In a session of their own they miss the terminal's Ctrl-C: the leader tells them when to stop.
            followers.append(
                subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
            )
            stack.callback(_reap, followers[-1])
        try:
            os.environ.update(MLX_HOSTFILE=hostfile.name, MLX_RANK="0")
            try:
                team = join("ring", _LOCAL_JOIN_SECONDS)
            finally:
                del os.environ["MLX_HOSTFILE"], os.environ["MLX_RANK"]
            team.followers = followers
            yield team
        except BaseException:
            for follower in followers:
                follower.kill()
            raise
