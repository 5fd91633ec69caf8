"""Flags that several commands share, each declared once."""

from typing import Annotated, Literal

import typer

from gabctl import threads
from gabctl.cli import output

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object per result and nothing else.")]
ForceFlag = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]
QuietFlag = Annotated[
    bool, typer.Option("--quiet", "-q", help="Show no progress or messages.", callback=output.set_quiet)
]
ThreadsOption = Annotated[
    int | None,
    typer.Option(
        "--threads", min=1, max=1024, help="CPU threads. Default: every available core.", callback=threads.use
    ),
]
DeviceOption = Annotated[
    Literal["auto", "cpu", "gpu"], typer.Option("--device", help="Where the model runs; auto prefers a GPU.")
]
DtypeOption = Annotated[
    Literal["f32", "bf16", "q8", "q4"] | None,
    typer.Option("--dtype", help="Precision of the weights. Default: as they are stored."),
]
ModelOption = Annotated[
    str | None,
    typer.Option(
        "--model",
        "-m",
        metavar="MODEL",
        help="A weights file, model folder, run or Hub name. Default: GABCTL_MODEL, this folder, the newest run.",
    ),
]
