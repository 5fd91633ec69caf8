"""What other people's models bring with them: defaults, stop ids, spare rows, start tokens and long contexts."""

import pytest

import gabctl as package
from gabctl.formats import load_model
from tests.infer import models
from tests.infer.test_eval import losses, peak_megabytes, prose
from tests.infer.test_generate import lines
from tests.serve.conftest import serving


def test_sampling_defaults_are_the_models_own_until_the_user_sets_them(gabctl, tmp_path):
    folder = models.open_model(tmp_path / "m", "dated", do_sample=True, temperature=5.0, top_k=1)
    model, flags = package.load(folder), ("-m", folder, "--max-tokens", 12, "--seed", 1, "--json")
    with serving(folder) as server:
        ways = [
            lambda *given, **_: gabctl("generate", "Hi", *flags, *given).json["text"],
            lambda *given, **_: gabctl("chat", *flags, *given, stdin="Hi").json["text"],
            lambda *_, **given: model.chat("Hi", max_tokens=12, seed=1, **given),
            lambda *_, **given: server.chat(max_tokens=12, seed=1, extra_body=given).choices[0].message.content,
        ]
        for way in ways:
            assert way() == way("--temperature", 0, temperature=0) != way("--top-k", 9, top_k=9)
            assert way("--top-k", 9, top_k=9) != way("--top-k", 9, "--temperature", 0.2, top_k=9, temperature=0.2)


@pytest.mark.parametrize("mode", [[], ["--chat"]])
def test_each_stop_id_of_the_generation_config_ends_a_reply(gabctl, tmp_path, mode):
    def ids(**generation):
        folder = models.open_model(tmp_path / "m", "dated", **generation)
        return gabctl("generate", "Hi", *mode, "-m", folder, "--temperature", 0, "--max-tokens", 9, "--json").json[
            "token_ids"
        ]

    free = ids()
    assert len(free) == 9
    for stops in [free[6], free[3]], [free[3], free[6]]:
        assert ids(eos_token_id=stops) == free[: min(map(free.index, stops))]


def test_spare_rows_are_never_generated(gabctl, tmp_path, backend):
    model = load_model(folder := models.open_model(tmp_path / "m", "dated", spare_rows=64))
    assert models.log_softmax(model, [5, 6])[-1].argmax() >= model.vocabulary.size
    for temperature in 0, 1:
        flags = "--temperature", temperature, "--seed", 0, "--top-k", 0, "--top-p", 1, "--max-tokens", 20, "--json"
        assert max(gabctl("generate", "Hi", "-m", folder, *flags).json["token_ids"]) < model.vocabulary.size


def test_documents_begin_with_the_start_token_and_keep_it_past_the_context(gabctl, tmp_path):
    model = load_model(folder := models.open_model(tmp_path / "m", "bracketed", context=64))
    start = model.vocabulary.marker("<s>")
    ids = [start, *model.vocabulary.encode(prose(40))]
    score = gabctl("eval", "-", "-m", folder, "--json", stdin=prose(40)).json
    assert (score["tokens"], score["loss"]) == (len(ids) - 1, pytest.approx(losses(model, ids).mean(), abs=1e-4))
    assert package.load(folder).score(prose(40)).loss == pytest.approx(score["loss"])

    new = gabctl("generate", prose(40), "-m", folder, "--temperature", 0, "--max-tokens", 6, "--json").json["token_ids"]
    assert len(ids) > 64 and new[:1] == models.uncached(model, [start, *ids[-63:]], 1)
    assert new[1:] == models.uncached(model, [start, *(ids + new[:1])[-47:]], 5)


def test_memory_follows_the_tokens_in_use_and_not_the_context(tmp_path):
    (tmp_path / "q.txt").write_text("".join(f"Question {number}?\n" for number in range(16)))
    flags = "generate", "--chat", "--prompts", tmp_path / "q.txt", "--max-tokens", 4, "-m"
    short, long = (models.open_model(tmp_path / str(context), "dated", context=context) for context in (256, 1 << 20))
    _, usual, found = (peak_megabytes(*flags, folder) for folder in (short, short, long))  # the first may compile
    assert found < usual + 20


def test_a_model_without_a_template_is_pointed_out_and_one_without_traces_cannot_think(gabctl, tmp_path):
    run = "chat", "--max-tokens", 2, "--json", "-m"
    base, tuned = (models.open_model(tmp_path / kind, kind) for kind in ("base", "dated"))
    result = gabctl(*run, base, stdin="Hi")
    assert "never tuned to chat" in result.stderr and len(lines(result)) == 1
    assert not gabctl(*run, tuned, stdin="Hi").stderr
    assert "cannot think" in gabctl(*run, tuned, "--think", stdin="Hi", status=2).stderr
    assert "cannot think" in gabctl("generate", "Hi", "--chat", "--think", "-m", tuned, status=2).stderr
