"""`experts show`, and the observation behind it."""

import json
from pathlib import Path

import numpy as np
import pytest

from gabctl import formats
from gabctl.data import Document, Reading, read_documents
from gabctl.experts.observing import observe
from gabctl.experts.passages import count_tokens, sample_passages
from tests.exports.models import CASES, PROSE, random_model
from tests.formats.helpers import DENSE, MOE
from tests.train.conftest import exchanges, write_records


def passages_of(*lengths):
    random = np.random.default_rng(0)
    return [Document(random.integers(200, size=length, dtype=np.int32), None) for length in lengths]


@pytest.mark.parametrize("case", ["qwen3_moe", "granitemoe"])
def test_what_is_observed_is_what_transformers_experts_do(gabctl, tmp_path, backend, uncompiled, case):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    path = random_model(tmp_path, *CASES[case])
    gabctl("convert", path, "export", "--to", "transformers")
    theirs, passages = transformers.AutoModelForCausalLM.from_pretrained("export"), passages_of(9, 40)
    experts, calls = (
        next(module for name, module in theirs.model.layers[1].named_modules() if name.endswith("experts")),
        [],
    )
    with torch.no_grad():
        with experts.register_forward_pre_hook(lambda _, arguments: calls.append(arguments)):
            theirs(torch.tensor(passages[1].ids[None]))
        x, chosen, shares = calls[0]
        norms = [experts(x, own[:, None], torch.ones(len(x), 1)).norm(dim=1) for own in chosen.T]
    seen = observe(formats.read_model(path), passages)
    np.testing.assert_array_equal(seen.chosen[1, 9:], chosen)
    np.testing.assert_allclose(seen.shares[1, 9:], shares, atol=1e-4)
    np.testing.assert_allclose(seen.norms[1, 9:], torch.stack(norms, dim=1), rtol=1e-3)


def test_an_opening_that_conversations_share_counts_once_and_changes_no_choice(tmp_path):
    stored = formats.read_model(random_model(tmp_path, *CASES["gab mixture"]))
    system = {"system": "You are the king's own messenger, and answer in few words."}
    records = [{"question": "Who?", "answer": "He."}, *(system | record for record in exchanges(0, 120))]
    chats = list(
        read_documents([write_records(tmp_path / "chats.jsonl", records)], stored.vocabulary, Reading(chat=True))
    )
    together = observe(stored, chats)
    assert 1024 < len(together.ids) < count_tokens(chats) / 2 and len(together.starts) == len(chats) + 1
    for number in 0, 1, len(chats) - 1:
        own = slice(*[*together.starts, None][number + 1 : number + 3])
        alone, length = observe(stored, chats[number : number + 1]), len(together.ids[own])
        np.testing.assert_array_equal(together.ids[own], alone.ids[-length:])
        np.testing.assert_allclose(together.norms[:, own], alone.norms[:, -length:], rtol=1e-3)


def test_a_sample_comes_from_all_over_a_text_or_its_shards_and_counts_the_rest(gabctl, tmp_path):
    write_records(tmp_path / "text.jsonl", [{"text": f"{word} {n}"} for word in ("king", "queen") for n in range(400)])
    file = formats.open_model_file(formats.find_model(MOE))
    gabctl("shard", "text.jsonl", "-v", MOE, "-o", "shards", "--val-fraction", 0)
    for name in "text.jsonl", "shards":
        whole, (part, left_out) = (sample_passages([name], Reading(), file, tokens) for tokens in (10**5, 300))
        assert len(whole.passages) == 800 and whole.tokens_left_out == 0
        assert 300 <= count_tokens(part) == count_tokens(whole.passages) - left_out < 320
        assert 0.3 < np.mean([b"king" in file.vocabulary.decode(ids) for ids, _ in part]) < 0.7


@pytest.fixture
def rigged(tmp_path):
    """In block 0 every token takes expert 0 and none expert 3. The digit 7 alone takes expert 2."""
    stored = formats.read_model(random_model(tmp_path, *CASES["gab mixture"]))
    weights = {name: np.array(weight) for name, weight in stored.weights.items()}
    weights["model.layers.0.self_attn.o_proj.weight"][:] = 0
    weights["model.embed_tokens.weight"][:, :2] = 1, -1
    weights["model.embed_tokens.weight"][stored.vocabulary.encode("7"), 1] = 1
    router = weights["model.layers.0.mlp.router.weight"] = np.zeros((4, 64), np.float32)
    router[:, :2] = [0.3, 0], [0, -0.1], [0, 0.1], [-1, 0]
    formats.write_safetensors(
        tmp_path / "rigged.safetensors", formats.StoredModel(stored.config, weights, stored.vocabulary)
    )
    (tmp_path / "sevens.txt").write_text("ab7" * 20)
    (tmp_path / "prose.txt").write_text(PROSE)
    return "rigged.safetensors"


def test_json_has_the_load_and_the_dead_overloaded_and_favoured(gabctl, rigged):
    result = gabctl("experts", "show", rigged, "sevens.txt", "prose.txt", "--json")
    sevens, prose = map(json.loads, result.text.splitlines())
    share = 20 / sevens["tokens"] / 2
    assert sevens["load"][0] == pytest.approx([0.5, 0.5 - share, share, 0]) and sum(sevens["load"][1]) == pytest.approx(
        1
    )
    assert (sevens["dead"][0], sevens["overloaded"][0], sevens["favoured_tokens"][0][2]) == ([3], [0], ["7"])
    assert (prose["dead"][0], prose["difference"][0]) == ([2, 3], pytest.approx(share))
    assert "sevens.txt gave" in result.stderr and "prose.txt gave" not in result.stderr


def test_the_heat_map_reads_without_colour_and_no_text_acts_on_the_terminal(gabctl, rigged):
    Path("\x1b[2J.txt").write_text("\x1b[2J\x07" * 50)
    assert "    0 ######······     2.0×" in (text := gabctl("experts", "show", rigged, "\x1b[2J.txt").text)
    assert "\\x1b" in text and not set(text) & set("\x1b\x07")
    assert "'7'" in gabctl("experts", "show", rigged, "sevens.txt", "--block", 0).text


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ([DENSE, "a.html"], "experts grow"),
        ([MOE, "a.html", "a.html", "a.html"], "quote the glob"),
        ([MOE, "a.html", "--block", 99], "Set --block from 0"),
        ([MOE, "a.html", "-o", "a.html", "--force"], "also an input"),
        ([MOE, "a.html", "-o", "page.png"], "ends in .html"),
        ([MOE, "missing.txt"], "missing.txt"),
    ],
)
def test_show_refuses(gabctl, arguments, advice):
    Path("a.html").write_text(PROSE)
    assert advice in gabctl("experts", "show", *arguments, status=2).stderr
