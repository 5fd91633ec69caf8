import tomllib

import pytest

from gabctl.train.recipe import built_in, load_recipe, parse_tables, to_recipe, to_toml
from tests.train.conftest import TINY, sets


def plan(gabctl, *arguments, command="pretrain"):
    return gabctl(command, *arguments, "--dry-run", "--json").json


def test_gab1b_is_the_published_run(gabctl, tmp_path):
    figures = plan(gabctl, "recipes/gab1b.toml")
    assert (figures["parameters"], figures["active_parameters"]) == (1_028_477_184, 107_752_704)
    assert (figures["steps"], figures["tokens"], figures["warmup_steps"]) == (947_501, 947_501 * 32_768, 9_475)
    assert [(stage["first_step"], stage["rows"], stage["context"]) for stage in figures["schedule"]] == [
        (1, 64, 512),
        (568_501, 32, 1024),
        (805_376, 16, 2048),
    ]
    assert figures["final_lr"] == pytest.approx(3e-5)
    assert 16 * figures["parameters"] < figures["memory_bytes"] < 22e9
    assert not list(tmp_path.iterdir())


def test_the_other_recipes_have_their_published_sizes(gabctl):
    assert plan(gabctl, "gab100m")["parameters"] == 99_753_216
    assert plan(gabctl, "wikigpt")["parameters"] == 25_473_024
    chat = plan(gabctl, "gab1b-chat", command="finetune")
    assert 0 <= chat["tokens"] - 941_343_647 < 32_768 and chat["lr"] == 3e-5
    assert plan(gabctl, "lora", command="finetune")["memory_bytes"] < 6e9


@pytest.mark.parametrize("name", built_in())
def test_a_shown_recipe_is_the_built_in_one_and_survives_writing(gabctl, name, tmp_path):
    (tmp_path / "mine.toml").write_bytes(gabctl("recipe", "show", name).stdout)
    recipe = load_recipe("mine.toml")
    assert recipe == load_recipe(name) == to_recipe(parse_tables(to_toml(recipe), name))
    assert name in gabctl("recipe", "list", "--json").json
    assert "memory" in gabctl("pretrain", name, "--dry-run").text


def test_every_key_is_listed_with_its_help(gabctl):
    listing = gabctl("recipe", "keys").text
    assert tomllib.loads(listing)["routing"] == {"capacity_factor": 1.25, "balance_loss": 0.01, "z_loss": 0.001}
    assert all("  # " in line for line in listing.splitlines()[1:] if " =" in line)


def test_setting_one_length_replaces_the_others(gabctl, text):
    assert plan(gabctl, "mini", *sets(train_tokens="1e4"))["steps"] == 5
    assert plan(gabctl, "gab100m", *sets(train_steps=7))["steps"] == 7
    one, ten = (plan(gabctl, "mini", "--data", text, *sets(train_epochs=n))["tokens"] for n in (1, 10))
    assert 10 * (one - 2048) < ten <= 10 * one


def test_odd_paths_survive_the_resolved_recipe():
    recipe = load_recipe("mini", ['data.path=a "b"\\c\n[é]😀\x1b\x7f'])
    assert to_recipe(parse_tables(to_toml(recipe), "")).data.path == 'a "b"\\c\n[é]😀\x1b\x7f'


def test_a_recipe_saved_on_windows_is_the_same(tiny, tmp_path):
    (tmp_path / "windows.TOML").write_text(TINY, "utf-8-sig", newline="\r\n")
    assert load_recipe(str(tmp_path / "windows.TOML")) == load_recipe(str(tiny))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"[train]\nstep = 3", "Did you mean train.steps?"),
        (b"[Train]\nSteps = 3", "Did you mean train.steps?"),
        (b"[train]\nlr = 3", "Did you mean optimizer.lr?"),
        (b"[optimizer]\nlearning_rate = 1e-4", "Did you mean optimizer.lr?"),
        (b"[optimizer]\nlearning-rat = 1e-4", "Did you mean optimizer.lr?"),
        (b"num_train_epochs = 3", "Did you mean train.epochs?"),
        (b"[model]\nhidden_size = 64", "Did you mean model.dim?"),
        (b"[train]\nbatch_size = 8", "Did you mean train.tokens_per_step?"),
        (b"[lora]\nr = 8", "Did you mean lora.rank?"),
        (b"[optimizer]\nnesterov = true", "`gabctl recipe keys` lists them"),
        (b"", "is empty"),
        (b"# to do\nversion = 1\n[train]\n", "is empty"),
        (b"[model]\nexperts = 2048", "model.experts cannot be 2048"),
        (b"steps = 3", "Did you mean train.steps?"),
        (b"[train]\nsteps = 3\ntokens = 9", "steps and tokens"),
        (b"[train]\nsteps = 'many'", "train.steps cannot be"),
        (b"[train]\nsteps = 0", "train.steps cannot be 0"),
        (b"[optimizer]\nlr = nan", "optimizer.lr cannot be nan"),
        (b"[train]\ncontext_schedule = [[0.5, 8]]", "must rise from 0"),
        (b"[train]\ncontext_schedule = [[0, 4096]]", "past model.context"),
        (b"[model]\nheads = 7", "multiple of its heads"),
        (b"[train\n", "line 1"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        ("[train]".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_recipe_is_refused_with_its_cause(gabctl, tmp_path, content, expected):
    (tmp_path / "bad.toml").write_bytes(content)
    assert expected in gabctl("pretrain", "bad.toml", "--dry-run", status=2).stderr


def test_a_bad_name_or_change_is_refused_with_the_nearest(gabctl):
    assert "Did you mean gab1b?" in gabctl("pretrain", "gab-1b", status=2).stderr
    assert "no recipe file" in gabctl("pretrain", "elsewhere/mini.toml", status=2).stderr
    assert "Did you mean optimizer.lr?" in gabctl("pretrain", "mini", "--set", "optimiser.lr=1", status=2).stderr
    assert "table.key=value" in gabctl("pretrain", "mini", "--set", "train.steps", status=2).stderr
