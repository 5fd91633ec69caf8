import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from mlx._distributed_utils.common import Hostfile

from gabctl.train.distributed.launch import free_addresses
from tests.conftest import command, spawn
from tests.train.conftest import column, saved_steps, sets, steps_logged, wait_for

EXACT = sets(train_steps=20, train_precision="f32")
ENDLESS = sets(train_steps=100_000)


def assert_same_losses(run, other):
    for key in "step", "loss", "val_loss":
        assert column(run, key) == pytest.approx(column(other, key), abs=1e-4)


@pytest.fixture
def ring(start, tmp_path):
    """Start one process for each command line, joined as MLX's launcher joins them."""

    def begin(*lines):
        (tmp_path / "hosts.json").write_text(json.dumps(free_addresses(len(lines))))
        environments = [os.environ | {"MLX_HOSTFILE": "hosts.json", "MLX_RANK": str(n)} for n in range(len(lines))]
        return [start(*line, "--threads", 1, env=env) for line, env in zip(lines, environments, strict=True)]

    return begin


def test_two_workers_match_one_and_either_number_resumes(gabctl, pretrain, tmp_path):
    gabctl(*pretrain, *EXACT, "-o", "one")
    gabctl(*pretrain, *EXACT, "-o", "two", "--stop-after", 1)
    result = spawn(*pretrain, *EXACT, "-o", "two", "--workers", 2, "--stop-after", 17, "--json")
    assert result.json["step"] == 18 and "with 2 workers" in result.stderr
    gabctl(*pretrain, *EXACT, "-o", "two")
    assert_same_losses(tmp_path / "two", tmp_path / "one")


def test_workers_with_unequal_shares_of_conversations_match_one_under_mlx_launch(gabctl, base, chats, tmp_path):
    shape = sets(train_tokens_per_step=96, train_micro_tokens=32, train_eval_every=5)
    line = "finetune", "finetune", "--from", base, "--data", chats, *EXACT, *shape
    gabctl(*line, "-o", "one")
    port = free_addresses(1)[0][0].split(":")[1]
    launcher = Path(sys.executable).with_name("mlx.launch"), "-n", "2", "--starting-port", port, "--"
    done = subprocess.run([*launcher, *command(*line, "-o", "two", "--threads", 1)], input=b"", capture_output=True)
    assert b"with 2 workers" in done.stderr
    assert_same_losses(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_worker_ends_the_other_and_the_run_resumes(gabctl, ring, pretrain, victim, tmp_path):
    line = *pretrain, *ENDLESS, *sets(train_checkpoint_minutes=0.001), "-o", "run"
    workers = ring(line, line)
    wait_for(lambda: saved_steps(tmp_path / "run"), *workers)
    workers[victim].kill()
    _, stderr = workers[1 - victim].communicate(timeout=60)
    assert workers[1 - victim].returncode == 1 and "error: worker" in stderr and "Traceback" not in stderr
    saved = saved_steps(tmp_path / "run")[-1]
    assert gabctl(*line, "--stop-after", 1, "--json").json["step"] == saved + 1


def test_a_stalled_worker_ends_the_run(start, pretrain, tmp_path):
    leader = start(*pretrain, *ENDLESS, *sets(train_stall_seconds=1), "-o", "run", "--workers", 2)
    wait_for(lambda: steps_logged(tmp_path / "run") > 8, leader)
    (follower,) = psutil.Process(leader.pid).children()
    follower.suspend()
    _, stderr = leader.communicate(timeout=60)
    assert leader.returncode == 1 and "no answer" in stderr


def test_a_signal_to_any_worker_saves_and_stops_all(ring, pretrain, tmp_path):
    line = *pretrain, *ENDLESS, "-o", "run"
    workers = ring(line, line)
    wait_for(lambda: steps_logged(tmp_path / "run") > 2, *workers)
    workers[1].send_signal(signal.SIGTERM)
    assert [worker.wait(60) for worker in workers] == [130, 130]
    assert saved_steps(tmp_path / "run") == [steps_logged(tmp_path / "run")]


def test_a_worker_with_other_data_is_refused(ring, pretrain, tiny, other_text):
    leader, follower = ring(pretrain, ("pretrain", tiny, "--data", other_text))
    assert "differs from worker 0" in follower.communicate(timeout=60)[1]
    assert (leader.wait(60), follower.returncode) == (1, 2)


def test_a_worker_that_cannot_join_says_so(pretrain, tmp_path):
    (tmp_path / "hosts.json").write_text(json.dumps(free_addresses(2)))
    program = (
        "from gabctl.cli import app; from gabctl.train.distributed import launch; launch.JOIN_SECONDS = 1; app.main()"
    )
    environment = os.environ | {"MLX_HOSTFILE": "hosts.json", "MLX_RANK": "0"}
    done = subprocess.run(
        [sys.executable, "-c", program, *pretrain], capture_output=True, env=environment, cwd=tmp_path
    )
    assert done.returncode == 1 and b"error: the other workers did not join within 1 s" in done.stderr


def test_the_documented_hostfile_is_one_that_mlx_launch_reads(tmp_path):
    page = Path(__file__).parents[2] / "docs/several-machines.md"
    (tmp_path / "hosts.json").write_text(page.read_text().split("```json")[1].split("```")[0])
    hosts = Hostfile.from_file(tmp_path / "hosts.json").hosts
    assert [[device is None for device in host.rdma] for host in hosts] == [[True, False], [False, True]]
