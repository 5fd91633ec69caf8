"""What every export does with its output."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.exports.models import CASES, random_model
from tests.formats.helpers import files_in

OUTPUTS = pytest.mark.parametrize(
    "output", [["out.gguf"], ["out", "--to", "ollama"], ["out", "--to", "mlx"]], ids=" ".join
)


@pytest.fixture
def model(tmp_path):
    return random_model(tmp_path / "source", *CASES["gab mixture"])


@OUTPUTS
@pytest.mark.parametrize("dtype", ["f32", "q4"])
def test_converting_again_does_nothing_and_another_model_needs_force(gabctl, model, output, dtype):
    assert gabctl("convert", model, *output, "--dtype", dtype, "--json").json["written"]
    assert not gabctl("convert", model, *output, "--dtype", dtype, "--json").json["written"]
    with model.open("r+b") as file:
        file.seek(-20_000, os.SEEK_END)
        file.write(bytes(20_000))
    assert "--force" in gabctl("convert", model, *output, "--dtype", dtype, status=2).stderr
    assert gabctl("convert", model, *output, "--dtype", dtype, "--force", "--json").json["written"]


@OUTPUTS
@pytest.mark.parametrize("existing", [False, True])
def test_a_disk_that_fills_up_leaves_all_as_it_was(gabctl, tmp_path, monkeypatch, model, output, existing):
    def write(descriptor, data, offset, real=os.pwrite):
        if offset > 100_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(descriptor, data, offset)

    if existing:
        gabctl("convert", model, *output, "--dtype", "bf16")
    before = files_in(tmp_path)
    monkeypatch.setattr(os, "pwrite", write)
    assert "No space" in gabctl("convert", model, *output, "--force", status=1).stderr
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("to", ["ollama", "mlx"])
def test_the_card_credits_the_base_and_nobody_elses_files_are_replaced(gabctl, model, to):
    gabctl("convert", model, "out", "--to", to)
    card = Path("out/README.md").read_text()
    assert 'base_model: "owner/base"\nlicense: "mit"' in card and "Its licence, mit," in card
    Path("mine").mkdir()
    Path("mine/README.md").write_text("Mine.")
    assert "not from a gabctl export" in gabctl("convert", model, "mine", "--to", to, "--force", status=2).stderr


@OUTPUTS
def test_exporting_needs_no_pytorch(tmp_path, model, output):
    program = "import sys; sys.modules.update(torch=None, transformers=None); from gabctl.cli import app; app.main()"
    subprocess.run([sys.executable, "-c", program, "convert", model, *output], cwd=tmp_path, check=True)
