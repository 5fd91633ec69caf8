"""`gabctl convert`."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from gabctl.cli import output
from gabctl.cli.options import DtypeOption, ForceFlag, JsonFlag, QuietFlag, ThreadsOption
from gabctl.cli.options.corpus import CorpusFlags, corpus_flags
from gabctl.errors import InputError
lazy from gabctl import formats, ops, quantize
lazy from gabctl.data import Reading

EXAMPLES = {
    "convert": "gabctl convert gab1b.weights model.safetensors\n"
    "gabctl convert runs/chat chat-q4.safetensors --dtype q4\n"
    "gabctl convert runs/chat my-model --to ollama"
}


@corpus_flags
def convert(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A weights file, model folder, run or Hub name.")],
    destination: Annotated[
        Path, typer.Argument(metavar="DST", help="A .safetensors, .gguf or .weights file, or a folder with --to.")
    ],
    dtype: DtypeOption = None,
    calibrate: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DATA",
            help="Files, folders or shards to calibrate q4 on. May be repeated. Default: the model's own samples.",
        ),
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Read DATA as conversations.")] = False,
    no_calibrate: Annotated[
        bool, typer.Option("--no-calibrate", help="Round to q4 at once. It is smaller, and loses several times more.")
    ] = False,
    to: Annotated[
        str | None,
        typer.Option("--to", metavar="PROGRAM", help="Write a folder for this program: transformers, ollama or mlx."),
    ] = None,
    config: Annotated[
        Path | None, typer.Option("--config", metavar="FILE", help="A config.json that gives SRC's shape.")
    ] = None,
    vocabulary: Annotated[
        str | None, typer.Option("--vocab", "-v", metavar="VOCAB", help="A vocab.json, or a model, to take it from.")
    ] = None,
    router: Annotated[
        Literal["before", "after"] | None,
        typer.Option(
            "--router",
            help="Where a flat SRC has each router: before or after its experts. For any other SRC, where a flat DST "
            "gets them. Default: found in SRC, and written before.",
        ),
    ] = None,
    *,
    reading: CorpusFlags,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
    quiet: QuietFlag = False,
    threads: ThreadsOption = None,
) -> None:
    """Convert a model to another precision, or for another program."""
    target = formats.output_format(destination, to)
    vocabulary_file = None if vocabulary is None else formats.vocabulary_source(vocabulary, output.progress)
    file = formats.open_model_file(
        formats.find_model(source, output.progress),
        config=formats.read_config(config) if config else None,
        vocabulary=formats.find_vocabulary(vocabulary_file) if vocabulary_file else None,
        router=router,
    )
    calibrator, reading = None, replace(reading, chat=chat)
    if not calibrate and reading != Reading():
        raise InputError("--chat and the flags for fields and folders say how to read DATA. Add --calibrate DATA.")
    if not no_calibrate and target.calibrates(file, dtype):
        ops.use_device("cpu")  # the rounding runs there anyway, and only there are results the same every time
        documents = quantize.read_text(calibrate, reading, file) if calibrate else ()
        calibrator = quantize.Calibrator(file.config, documents, output.progress)
    elif calibrate:
        raise InputError(
            "--calibrate is for --dtype q4, from a model that is not q4 yet, without --no-calibrate. Leave it out."
        )
    result = formats.convert(
        file,
        destination,
        target,
        dtype=dtype,
        router=router if router and file.format != "flat" else "before",
        force=force,
        other_inputs=filter(None, [config, vocabulary_file]),
        progress=output.progress,
        calibrator=calibrator,
    )
    size = result.weights.stat().st_size
    differences, commands = target.differences(file), list(map(shlex.join, target.commands(destination, file)))
    if as_json:
        fields = {"format": target.name, "dtype": result.dtype, "bytes": size, "written": result.written}
        output.print_json({"path": str(destination), **fields, "differences": differences, "commands": commands})
        return
    if result.written:
        output.say(f"Wrote {destination} ({target.name}, {result.dtype}, {output.scaled(size, 'B')}).")
    else:
        output.say(f"{destination} already holds the same tensors, so nothing was written.")
    for difference in differences:
        output.say(difference)
    for command in commands:
        print(output.inert(command))
