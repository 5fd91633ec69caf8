"""`gabctl recipe new`"""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from gabctl.cli import output
from gabctl.cli.options import DeviceOption, ForceFlag, JsonFlag, QuietFlag, ThreadsOption
from gabctl.errors import InputError
from gabctl.files import check_output, write_whole
lazy from gabctl import ops
lazy from gabctl.data import open_shards
lazy from gabctl.model import count_parameters
lazy from gabctl.train import fit_to_time
lazy from gabctl.train.datasets import DEFAULT_FOLDERS
lazy from gabctl.train.recipe import sizing, to_recipe, to_toml
lazy from gabctl.train.recipe.model_table import ASSUMED_VOCAB
lazy from gabctl.train.recipe.sizing import Corpus

_PART = r"(\d{1,15}(?:\.\d+)?(?:e\d{1,2})?|\.\d+)\s*([a-z]*)\s*"
_COUNTS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9}
_SECONDS = {
    spelling: seconds
    for word, seconds in {"second": 1, "minute": 60, "hour": 3600, "day": 86_400, "week": 604_800}.items()
    for spelling in (word[0], word[:3], word, f"{word}s")
}
_LONGEST_SECONDS = 366 * 86_400


def _amount(text: str, units: Mapping[str, float]) -> float:
    """The sum of the numbers with their units, as in `1h30m`; 0 if the text is anything else."""
    parts = re.split(_PART, text.strip().lower().replace("_", ""))
    numbers, named = parts[1::3], parts[2::3]
    if any(parts[::3]) or not set(named) <= units.keys() or len(set(named)) < len(named):
        return 0
    return sum(float(number) * units[unit] for number, unit in zip(numbers, named, strict=True))


def _corpus(data: Path | None) -> Corpus:
    path = data or Path(DEFAULT_FOLDERS["pretrain"])
    if not (data or path.exists()):
        output.say(f"There is no {path} yet, so the size assumes {ASSUMED_VOCAB:,} ids. --data names shards.")
        return Corpus(path, ASSUMED_VOCAB, None)
    shards = open_shards(path)
    if shards.chat:
        raise InputError(f"{path} holds conversations, and this recipe is for text. Train on them with `finetune`.")
    return Corpus(path, shards.vocabulary.size, shards.train.tokens)


def new(
    size: Annotated[str | None, typer.Option("--size", metavar="N", help="Parameters, as in 25M or 1B.")] = None,
    time: Annotated[
        str | None, typer.Option("--time", metavar="TIME", help="How long the run may take here, as in 20m or 1h30m.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option("--data", metavar="DIR", help="The shard folder. Default: data/pretrain.")
    ] = None,
    dense: Annotated[
        bool | None, typer.Option("--dense/--mixture", help="Default: a mixture, or by the budget for --time alone.")
    ] = None,
    file: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: stdout.")] = None,
    force: ForceFlag = False,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonFlag = False,
    quiet: QuietFlag = False,
) -> None:
    """Write the faster recipe for a size, a time on this machine, or both."""
    parameters, seconds = _amount(size or "", _COUNTS), _amount(time or "", _SECONDS)
    if size is None and time is None:
        raise InputError("say how large or how long, as in --size 25M or --time 2h.")
    if size is not None and not parameters:
        raise InputError(f"--size {size}: write a number of parameters, as in 800k, 25M or 1.3B.")
    if time is not None and not 0 < seconds <= _LONGEST_SECONDS:
        raise InputError(f"--time {time}: write a time of up to a year with its unit, as in 90s, 20m, 1h30m or 3d.")
    if file:
        check_output(file, force=force)
    corpus, where = _corpus(data), ops.use_device(device).upper()
    sized = partial(fit_to_time.for_time, seconds) if seconds else sizing.for_size
    plan = sized(parameters, corpus, dense=bool(dense))
    too_little = dense is None and not sizing.mixture_pays(plan, corpus)
    if too_little and not parameters:  # with as many parameters, a dense model would be several times slower
        plan = sized(parameters, corpus, dense=True)

    tables = sizing.tables(plan, corpus)
    tokens = tables["train"]["steps"] * tables["train"]["tokens_per_step"]
    total, active = count_parameters(plan.config), count_parameters(plan.config, active=True)
    takes = plan.tokens_per_second and tokens / plan.tokens_per_second
    lines = [f"The faster recipe for {output.scaled(total, 'parameters')} and {output.scaled(tokens, 'tokens')}."]
    if too_little:
        way_out = "Without --size, --time chooses a model that suits it" if parameters else "So this model is dense"
        lines.append(f"Experts need more text than it will see. {way_out}.")
    if takes:
        lines.append(f"Its steps take about {output.duration(takes)} on the {where} that timed them.")
    if corpus.tokens and plan.tokens == sizing.MOST_PASSES * corpus.tokens:
        lines.append(f"It stops at {sizing.MOST_PASSES} passes over the data. More text would make a better model.")
    text = "".join(f"# {line}\n" for line in lines) + "\n" + to_toml(to_recipe(tables))
    if file:
        with write_whole(file) as stream:
            stream.write(text.encode())
        output.say(" ".join(lines))
    if file or as_json:
        result = {"output": file and str(file), "parameters": total, "active_parameters": active, "tokens": tokens}
        output.show(result | ({"seconds": takes, "recipe": tables} if as_json else {}), as_json)
    else:
        print(text, end="")
