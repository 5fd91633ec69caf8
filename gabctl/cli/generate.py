"""`gabctl generate`"""

import sys
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from gabctl.cli import output
from gabctl.cli.chat.tuning import check_chats
from gabctl.cli.options import DeviceOption, DtypeOption, JsonFlag, ModelOption, QuietFlag, ThreadsOption
from gabctl.cli.options.constraints import constraint_flags
from gabctl.cli.options.corpus import CorpusFlags, corpus_flags
from gabctl.cli.options.model import open_model
from gabctl.cli.options.sampling import ParallelOption, SystemOption, ThinkFlag, sampling_flags
from gabctl.cli.streaming import ReplyPrinter, dimmed
from gabctl.errors import InputError
from gabctl.infer.settings import PARALLEL, settings_for
lazy from gabctl import ops
lazy from gabctl.infer.engine import Engine
lazy from gabctl.infer.one_shot import checked, continuations, last_question, replies_to
lazy from gabctl.infer.prompts import decode_text, read_prompts
lazy from gabctl.infer.question_files import answered, chat_of, read_questions
lazy from gabctl.infer.reply import Reply
lazy from gabctl.tokenizer import Chat

EXAMPLES = {
    "generate": 'gabctl generate "Once upon a time" -m runs/mini --max-tokens 100\n'
    "gabctl generate --chat --prompts questions.txt -m runs/chat > answers.jsonl"
}


@corpus_flags
@constraint_flags
@sampling_flags()
def generate(
    prompt: Annotated[str | None, typer.Argument(help="The text to continue. Default: stdin, if it is piped.")] = None,
    model: ModelOption = None,
    prompts: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help='A prompt a line, or {"prompt": …} in a .jsonl file; with --chat, also tables and conversations. '
            "Prints JSON Lines.",
        ),
    ] = None,
    plain: Annotated[bool, typer.Option("--plain", help="Read markers such as <|end|> as ordinary text.")] = False,
    chat: Annotated[bool, typer.Option("--chat", help="Answer each prompt as a conversation of its own.")] = False,
    system: SystemOption = "",
    think: ThinkFlag = None,
    *,
    sampling: dict[str, Any],
    constraint: dict[str, Any],
    reading: CorpusFlags,
    parallel: ParallelOption = PARALLEL,
    dtype: DtypeOption = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonFlag = False,
    quiet: QuietFlag = False,
) -> None:
    """Continue a text, or many texts in batches. With --chat, answer questions.

    Past the model's context, a continuation goes on from the latest text.
    """
    if prompts and prompt is not None:
        raise InputError("there is both a PROMPT and --prompts. Give one of them.")
    if not chat and (system or think or "think_budget" in sampling or reading != type(reading)()):
        raise InputError("--system, --think and the flags that read records are for questions. Add --chat.")
    if prompt is None and not prompts:
        prompt = "" if sys.stdin.isatty() else decode_text(sys.stdin.buffer.read(), "stdin")
        prompt = prompt.removesuffix("\n") if chat else prompt
    if chat:
        if not prompts and not (prompt or "").strip():
            raise InputError("there is no question to answer. Give one as PROMPT, or many with --prompts FILE.")
        chats = read_questions(prompts, reading, system) if prompts else [chat_of(prompt or "", system)]
        texts = [last_question(one) for one in chats]
    else:
        chats, texts = [], read_prompts(prompts) if prompts else [prompt or ""]

    ops.use_device(device)
    loaded = open_model(model, dtype)
    engine = Engine(loaded.transformer, loaded.vocabulary, parallel)
    settings = settings_for(loaded, sampling | constraint, chat=chat)
    if chat:
        check_chats(loaded, model or str(loaded.path))
        replies = replies_to(engine, chats, settings, think=think)
    else:
        replies = continuations(engine, texts, settings, plain=plain)
    if prompts or as_json:
        _print_results(checked(engine.finish_all(replies)), texts, chats, with_prompt=bool(prompts))
    else:
        _stream(engine, next(replies), lead="" if chat else texts[0], traces=not quiet)


def _print_results(replies: Iterable[Reply], texts: list[str], chats: list[Chat], *, with_prompt: bool) -> None:
    unfit = 0
    # On a terminal the results are the progress, and a bar would be drawn through them.
    bar = nullcontext(None) if sys.stdout.isatty() else output.progress("Generating", len(texts), "prompts")
    with bar as advance:
        for index, reply in enumerate(replies):
            result: dict[str, Any] = {"prompt": texts[index]} if with_prompt else {}
            result |= {"text": reply.text, "token_ids": reply.token_ids, "finish_reason": reply.finish}
            result |= answered(chats[index], reply) if chats else {}
            output.print_json(result)
            unfit += "label" in result
            if advance:
                advance(1)
    if unfit and with_prompt:
        output.warn(
            f'{unfit:,} of {len(texts):,} replies are cut off or empty. They have "label": false, so training leaves '
            "them out. Raise --max-tokens to let more of them finish."
        )


def _stream(engine: Engine, reply: Reply, *, lead: str, traces: bool) -> None:
    printer, lead = ReplyPrinter(reply, traces=traces), output.inert(lead) if sys.stdout.isatty() else ""
    for _ in engine.stream(reply):
        if lead:  # only now, so that no message about loading lands inside the text
            print(dimmed(lead, sys.stdout), end="")
            lead = ""
        printer.update()
    printer.close()
    list(checked([reply], bare=True))
