"""`gabctl generate`"""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gabctl.cli import output
from gabctl.cli.options import DeviceOption, DtypeOption, JsonFlag, ModelOption, QuietFlag, ThreadsOption
from gabctl.cli.options.model import open_model
from gabctl.cli.options.sampling import ParallelOption, sampling_flags
from gabctl.cli.streaming import ReplyPrinter, dimmed
from gabctl.errors import InputError
from gabctl.infer.settings import PARALLEL, Settings

if TYPE_CHECKING:
    from gabctl.infer.reply import Reply

EXAMPLES = {"generate": 'gabctl generate "Once upon a time" -m runs/mini --max-tokens 100'}


@sampling_flags(without=("think_budget",))
def generate(
    prompt: Annotated[str | None, typer.Argument(help="The text to continue. Default: stdin, if it is piped.")] = None,
    model: ModelOption = None,
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help='A prompt a line, or {"prompt": …} in a .jsonl file. Prints JSON Lines.'),
    ] = None,
    plain: Annotated[bool, typer.Option("--plain", help="Read markers such as <|end|> as ordinary text.")] = False,
    *,
    sampling: dict[str, Any],
    parallel: ParallelOption = PARALLEL,
    dtype: DtypeOption = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonFlag = False,
    quiet: QuietFlag = False,
) -> None:
    """Continue a text, or many texts in batches.

    Past the model's context, it goes on from the latest text.
    """
    from gabctl import ops
    from gabctl.infer.engine import Engine
    from gabctl.infer.prompts import decode_text, encode_prompt, read_prompts
    from gabctl.infer.reply import Reply

    settings = Settings(**sampling)
    if prompts and prompt is not None:
        raise InputError("there is both a PROMPT and --prompts. Give one of them.")
    if prompt is None and not prompts:
        prompt = "" if sys.stdin.isatty() else decode_text(sys.stdin.buffer.read(), "stdin")
    texts = read_prompts(prompts) if prompts else [prompt or ""]
    ops.use_device(device)
    loaded = open_model(model, dtype)
    engine = Engine(loaded.transformer, loaded.vocabulary, parallel)

    def replies() -> Iterator[Reply]:
        seen: Counter[str] = Counter()
        for number, text in enumerate(texts, 1):
            ids = encode_prompt(loaded.vocabulary, text, plain=plain)
            if len(ids) > engine.context:
                which = f"prompt {number:,}" if prompts else "the prompt"
                output.warn(f"{which} has {len(ids):,} tokens, and the model sees only the last {engine.context:,}.")
            yield Reply(loaded.vocabulary, ids[-engine.context :], settings, variant=seen[text])
            seen[text] += 1

    if prompts or as_json:
        # On a terminal the results are the progress, and a bar would be drawn through them.
        bar = nullcontext(None) if sys.stdout.isatty() else output.progress("Generating", len(texts), "prompts")
        with bar as advance:
            for text, reply in zip(texts, engine.finish_all(replies()), strict=True):
                output.print_json(({"prompt": text} if prompts else {}) | _result(reply))
                if advance:
                    advance(1)
        return
    printer, lead = ReplyPrinter(), output.inert(texts[0]) if sys.stdout.isatty() else ""
    for pieces in engine.stream(next(replies())):
        if lead:  # only now, so that no message about loading lands inside the text
            print(dimmed(lead, sys.stdout), end="")
            lead = ""
        printer.add(pieces)
    printer.close()


def _result(reply: "Reply") -> dict[str, Any]:
    return {"text": reply.text, "token_ids": reply.token_ids, "finish_reason": reply.finish}
