"""`gabctl plot`: runs side by side, as a picture or in the terminal."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from gabctl.cli import output
from gabctl.cli.options import ForceFlag, JsonFlag, QuietFlag
from gabctl.errors import InputError
from gabctl.files import check_output, write_whole
lazy from gabctl.cli.plot import charts
lazy from gabctl.runs.curves import read_curves

EXAMPLES = {"plot": "gabctl plot runs/mini runs/wider -o curves.png"}
_PICTURES = "png", "svg", "pdf", "jpg", "jpeg"


def plot(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, finished or in progress.")],
    picture: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="A .png, .svg, .pdf or .jpg to write.")
    ] = None,
    against: Annotated[
        Literal["tokens", "step", "seconds"], typer.Option("--x", help="The horizontal axis.")
    ] = "tokens",
    force: ForceFlag = False,
    as_json: JsonFlag = False,
    quiet: QuietFlag = False,
) -> None:
    """Compare runs' losses, gradients, speed and routing. Without -o, draw them in the terminal."""
    kind = picture.suffix[1:].lower() if picture else ""
    if picture:
        if kind not in _PICTURES:
            raise InputError(f"{picture}: a picture's name ends in one of .{', .'.join(_PICTURES)}.")
        check_output(picture, force=force)
    curves = {output.inert(str(run)): read_curves(run, against) for run in runs}
    if picture:
        with write_whole(picture) as file:
            charts.draw_picture(curves, against, file, kind)
        output.say(f"Wrote {picture}.")
    if as_json:
        for run, named in curves.items():
            thinned = {name: curve.thinned(charts.POINTS) for name, curve in named.items()}
            output.print_json(
                {"run": run} | {name: {against: x.tolist(), "value": y.tolist()} for name, (x, y) in thinned.items()}
            )
    elif not picture:
        charts.draw_text(curves, against)
