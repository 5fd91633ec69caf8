import os
import shutil
from pathlib import Path

import pexpect
import pytest

from gabctl import formats
from gabctl.errors import InputError
from gabctl.formats.sources.model_name import is_hub_name
from tests.conftest import command
from tests.formats.helpers import DENSE, MOE, described, fake_run, published


def test_model_safetensors_comes_first_and_other_ties_are_listed(tmp_path):
    published(tmp_path, MOE)
    for name in "a.weights", "B.WEIGHTS", "._a.weights":
        shutil.copyfile(MOE / "model.weights", tmp_path / name)
    assert formats.find_model(tmp_path).name == "model.safetensors"
    shouted = (tmp_path / "model.safetensors").rename(tmp_path / "model.SAFETENSORS")
    assert formats.find_model(tmp_path).samefile(shouted)
    shouted.unlink()
    with pytest.raises(InputError, match=r"several models: B.WEIGHTS, a.weights\."):
        formats.find_model(tmp_path)
    (tmp_path / "a.weights").unlink()
    assert formats.read_model(tmp_path).config.experts == 4


def test_a_run_gives_its_final_model_or_else_its_newest_checkpoint(tmp_path):
    run = fake_run(tmp_path / "run", steps=["99", "100"], final=MOE)
    assert formats.find_model(run) == run / "model.safetensors"
    (run / "model.safetensors").unlink()
    assert formats.find_model(run) == run / "checkpoints/step-100/model.safetensors"
    with pytest.raises(InputError, match="not saved a checkpoint yet"):
        formats.find_model(fake_run(tmp_path / "new"))


def test_a_run_names_its_data(gabctl, tmp_path):
    assert gabctl("inspect", fake_run(tmp_path / "one"), "--json").json["data"] == ["/home/someone/data/pretrain"]
    mixed = fake_run(tmp_path / "mix", recipe='[data]\nmix = { "/a" = 0.8, "/b" = 0.2 }')
    assert gabctl("inspect", mixed, "--json").json["data"] == ["/a", "/b"]


def test_without_a_name_the_nearest_model_is_chosen_and_said(gabctl, tmp_path, monkeypatch):
    def chosen():
        result = gabctl("inspect", "--json")
        assert f"Using {result.json['path']} " in result.stderr
        return result.json["path"]

    assert "-m gszauer/Gab1B" in gabctl("generate", status=2).stderr
    old, _ = fake_run(tmp_path / "runs/z", final=MOE), fake_run(tmp_path / "runs/a", steps=["1"])
    os.utime(old / "model.safetensors", (1, 1))
    assert chosen() == "runs/a/checkpoints/step-1/model.safetensors"
    published(tmp_path, MOE)
    assert chosen() == "model.safetensors"
    monkeypatch.setenv("GABCTL_MODEL", str(DENSE))
    assert chosen() == str(DENSE / "model.weights")
    monkeypatch.setenv("GABCTL_MODEL", "gone")
    assert "GABCTL_MODEL: gone does not exist" in gabctl("inspect", status=2).stderr


def test_a_terminal_may_decline_the_download(tmp_path):
    program, *arguments = command("inspect")
    with pexpect.spawn(program, arguments, cwd=tmp_path, encoding="utf-8") as terminal:
        terminal.expect("Download Gab 1B")
        terminal.sendline("")
        terminal.expect("gabctl demo")
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 2


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    assert is_hub_name("gszauer/Gab1B") and is_hub_name("Ma7ee7/WikiGPT-25M@refs/pr/1")
    for name in "runs/mnii", "models/private", "old/model.safetensors", "./a", "../a", "/a/b", "a/b/c", "mini":
        assert not is_hub_name(name)
    assert not is_hub_name(Path("gszauer/Gab1B"))


def test_a_vocabulary_comes_from_a_file_a_folder_or_a_model(tmp_path):
    run, folder = fake_run(tmp_path / "run", steps=["1"]), described(tmp_path / "folder", DENSE)
    sources = DENSE / "vocab.json", DENSE, DENSE / "model.weights", run, folder
    assert {formats.find_vocabulary(source).size for source in sources} == {384}


def test_a_models_own_vocabulary_comes_before_one_beside_it(tmp_path):
    formats.write_flat(tmp_path / "own.weights", formats.read_model(MOE))
    (tmp_path / "vocab.json").write_text('{"reserved": [], "merges": []}')
    assert formats.find_vocabulary(tmp_path).size == formats.load_model(tmp_path).vocabulary.size == 384
