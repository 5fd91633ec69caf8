"""Flat weights to safetensors and back, at the published shapes, beside `cp` of the same file."""

import filecmp
import os
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import CACHE, GABCTL, Contender, Figure, Finished, Measure, Row, Sample, run_command
from benchmarks.models import cached, model_file
from gabctl.model import GAB_1B, GAB_100M, ModelConfig

_ALLOWANCE_SECONDS = 2


def flat_file(config: ModelConfig) -> Path:
    """A flat file as the author's would be: with nothing beside it to say its shape or where its routers lie."""

    def write(path: Path) -> None:
        run_command(*GABCTL, "convert", model_file(config, "f32"), path, "--force")
        path.with_name(f"{path.name}.json").unlink()

    return cached(config, "f32.weights", write)


def _round_trip(flat: Path, *program: object) -> tuple[Finished, Finished]:
    """`program SRC DST` there and back. Both contenders make the same trip, so they meet the same page cache."""
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        there, back = Path(folder, "model.safetensors"), Path(folder, "model.weights")
        out = run_command(*program, flat, there)
        os.sync()  # so that the way back does not wait on the disk for the way out
        home = run_command(*program, there, back)
        if not filecmp.cmp(flat, back, shallow=False):
            raise RuntimeError("the round trip changed the file")
    return out, home


def _convert(config: ModelConfig) -> Measure:
    def measure() -> Sample:
        out, home = _round_trip(flat_file(config), *GABCTL, "convert")
        return {"out": out.seconds, "home": home.seconds, "memory": max(out.peak_bytes, home.peak_bytes) / 1e9}

    measure()  # brings the source into the page cache
    return measure


def _copy(config: ModelConfig) -> Measure:
    def measure() -> Sample:
        out, home = (2 * way.seconds + _ALLOWANCE_SECONDS for way in _round_trip(flat_file(config), "cp"))
        return {"out": out, "home": home}

    return measure


def rows() -> list[Row]:
    return [
        Row(
            f"convert-{name.lower().replace(' ', '')}",
            [
                Figure(f"Convert {name}, flat to safetensors", "s", share=1, quantity="out"),
                Figure(f"Convert {name}, safetensors to flat", "s", share=1, quantity="home"),
                Figure(f"Convert {name}, peak memory", "GB", limit=1, quantity="memory"),
            ],
            ours=Contender("gabctl", partial(_convert, config)),
            peers=[Contender(f"the limit, 2 × cp + {_ALLOWANCE_SECONDS} s", partial(_copy, config))],
            setup=partial(flat_file, config),
            rounds=3,
        )
        for name, config in (("Gab 1B", GAB_1B), ("Gab 100M", GAB_100M))
    ]
