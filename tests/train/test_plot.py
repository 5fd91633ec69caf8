import json
import shutil

import pytest

from tests.train.conftest import column


def test_a_picture_shows_every_run_and_replaces_nothing_unasked(gabctl, base, tmp_path):
    other = shutil.copytree(base, tmp_path / "_cost $5 to $^")
    gabctl("plot", base, other.name, "-o", "curves.SVG")
    picture = (tmp_path / "curves.SVG").read_text()
    assert all(words in picture for words in (other.name, "Held-out loss", "Tokens a second", "expert"))
    assert "--force" in gabctl("plot", base, "-o", "curves.SVG", status=2).stderr


def test_the_terminal_drawing_falls_as_the_loss_does(gabctl, base):
    rows = gabctl("plot", base).text.split("Training loss\n")[1].splitlines()[:9]
    assert float(rows[0].split()[0]) == pytest.approx(max(column(base, "loss")), abs=0.01)
    places = [row.index("*") for row in rows]
    assert places == sorted(places)


def test_a_long_run_is_averaged_and_a_torn_last_line_ignored(gabctl, tmp_path):
    lines = [json.dumps({"step": n, "tokens": 10 * n, "loss": 3.0 + n % 2}) for n in range(1, 8001)]
    (tmp_path / "metrics.jsonl").write_text("\r\n".join([*lines, '{"step": 80']), "utf-8-sig")
    assert gabctl("plot", ".", "--json").json["loss"]["value"] == [3.5] * 400


def test_what_is_no_run_or_no_picture_is_refused(gabctl, base):
    assert "not a run" in gabctl("plot", ".", status=2).stderr
    assert ".png" in gabctl("plot", base, "-o", "curves.txt", status=2).stderr
