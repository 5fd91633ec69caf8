"""What every export does with its output."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gabctl import formats
from gabctl.errors import InputError
from gabctl.formats.model_file import Provenance
from tests.exports.models import CASES, PROSE, open_vocabulary, random_model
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


def test_what_transformers_saved_from_an_export_is_not_replaced(gabctl, tmp_path):
    transformers = pytest.importorskip("transformers", reason="needs the parity extra")
    model = random_model(tmp_path, *CASES["llama"])
    for _ in range(2):
        gabctl("convert", model, "out", "--to", "transformers", "--force")
    transformers.AutoModelForCausalLM.from_pretrained("out").save_pretrained("mine")
    assert "not from a gabctl" in gabctl("convert", model, "mine", "--to", "transformers", "--force", status=2).stderr


@OUTPUTS
def test_an_export_is_refused_as_a_model_before_any_work(gabctl, model, output):
    gabctl("convert", model, *output)
    Path("text.txt").write_text(PROSE)
    for command in ["inspect"], ["eval", "text.txt", "-m", model, "-m"]:
        assert "does not read them" in gabctl(*command, output[0], status=2).stderr
    with pytest.raises(InputError, match="does not read them"):
        formats.find_model(output[0])


@pytest.mark.parametrize("to", ["mlx", "transformers"])
def test_a_marker_that_ends_a_turn_only_in_the_template_stops_a_reply(gabctl, tmp_path, to):
    vocabulary = open_vocabulary(tmp_path / "words", "thinking")
    end = vocabulary.markers["<|im_end|>"]
    assert end not in vocabulary.stop_ids
    gabctl("convert", random_model(tmp_path, "llama", {}, vocabulary), "out", "--to", to)
    for file in "config.json", "generation_config.json":
        assert end in json.loads(Path("out", file).read_text())["eos_token_id"]


@pytest.mark.parametrize(("to", "chatting"), [("mlx", "mlx_lm.chat"), ("transformers", "apply_chat_template")])
@pytest.mark.parametrize("tuned", [False, True])
def test_only_a_chat_model_is_offered_for_chat(gabctl, tmp_path, to, chatting, tuned):
    model = random_model(tmp_path, *CASES["gab"], provenance=Provenance(tuned_to_chat=tuned))
    printed = gabctl("convert", model, "out", "--to", to).text
    assert (chatting in printed + Path("out/README.md").read_text()) == tuned


@pytest.mark.parametrize(
    ("family", "context", "tuned", "said"),
    [
        ("llama", 4096, True, None),
        ("llama", 131_072, True, "4,096 of this model's 131,072"),
        ("llama", 256, False, "plain text"),
        ("qwen3", 256, True, "Qwen's rules"),
    ],
)
def test_convert_says_what_ollama_does_differently(gabctl, tmp_path, family, context, tuned, said):
    model = random_model(tmp_path, family, {"context": context}, provenance=Provenance(tuned_to_chat=tuned))
    differences = gabctl("convert", model, "out", "--to", "ollama", "--json").json["differences"]
    assert [said in line for line in differences] == [True] * bool(said)


@OUTPUTS
def test_exporting_needs_no_pytorch(tmp_path, model, output):
    program = "import sys; sys.modules.update(torch=None, transformers=None); from gabctl.cli import app; app.main()"
    subprocess.run([sys.executable, "-c", program, "convert", model, *output], cwd=tmp_path, check=True)
