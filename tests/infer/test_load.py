"""`gabctl.load`"""

import subprocess
import sys

import pytest

import gabctl as package
from gabctl.errors import InputError
from tests.conftest import FIXTURES
from tests.infer import models
from tests.infer.test_generate import lines

MOE, WIKI = FIXTURES / "tiny-moe", FIXTURES / "tiny-wikigpt"


def test_importing_gabctl_imports_nothing_else():
    program = "import sys; before = set(sys.modules); import gabctl; print(*set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["gabctl"]


def test_chat_gives_the_commands_answers(gabctl, tmp_path):
    path = models.chaotic(tmp_path / "m.safetensors", 256)
    flags = "--system", "Be brief.", "--seed", 4, "--max-tokens", 9, "--json"
    (turn,) = lines(gabctl("chat", "-m", path, *flags, stdin="Who?"))
    model, settings = package.load(path), {"seed": 4, "max_tokens": 9}
    assert model.chat("Who?", system="Be brief.", **settings) == turn["text"] != model.chat("Who?", **settings)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who?"}]
    assert model.chat(messages, **settings) == turn["text"]
    assert package.load(models.polite(tmp_path / "p.safetensors")).chat("Hi", think=True, stop="there") == "Hello "


def test_generate_gives_the_commands_texts(gabctl):
    printed = lines(gabctl("generate", "--prompts", "-", "-m", MOE, "--seed", 1, stdin="One\nTwo\nOne"))
    model = package.load(MOE)
    assert model.generate(["One", "Two", "One"], seed=1) == [result["text"] for result in printed]
    assert model.generate("Two", seed=1) == printed[1]["text"]


@pytest.mark.parametrize(
    ("folder", "text"), [(MOE, "The quick delta floods. " * 20), (WIKI, "The quick delta floods. " * 9 + "河")]
)
def test_score_gives_the_commands_figures(gabctl, folder, text):
    printed, score = gabctl("eval", "-", "-m", folder, "--json", stdin=text).json, package.load(folder).score(text)
    assert score._asdict() == pytest.approx({name: printed[name] for name in score._fields})
    assert package.load(folder).score([text, text]).tokens == 2 * score.tokens


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.chat([]), "one or more messages"),
        (lambda model: model.chat([{"role": "robot", "content": "Hi"}]), "roles"),
        (lambda model: model.chat([{"role": "user"}]), "content"),
        (lambda model: model.chat("word " * 99), "Shorten it"),
        (lambda model: model.generate("A", top_p=2), "top_p must be"),
        (lambda model: model.score(""), "nothing to score"),
    ],
)
def test_bad_input_is_refused_and_the_model_goes_on(call, message):
    model = package.load(MOE)
    before = model.generate("A", temperature=0, max_tokens=5)
    with pytest.raises(InputError, match=message):
        call(model)
    assert model.generate("A", temperature=0, max_tokens=5) == before
