"""`gabctl grpo`"""

from typing import Annotated

import typer

from gabctl.cli.options.sampling import ThinkFlag
from gabctl.cli.train import OwnFlags, training_command
from gabctl.infer.answers.matching import Match

EXAMPLES = {
    "grpo": "gabctl grpo --from HuggingFaceTB/SmolLM2-135M-Instruct --data sums.csv --match number -o runs/sums\n"
    "gabctl grpo --from runs/chat --data questions.jsonl --reward rewards.py:score"
}


def _flags(
    match: Annotated[
        Match | None,
        typer.Option(help="Reward a reply that is right by this rule of `eval`. Default: what the answers call for."),
    ] = None,
    reward: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:FUNCTION", help="Reward by a function of a reply and its record, in its place."),
    ] = None,
    think: ThinkFlag = None,
) -> OwnFlags:
    return OwnFlags({"grpo.match": match, "grpo.think": think}, {} if reward is None else {"reward": reward})


grpo = training_command("grpo", "Train a chat model on its own replies to questions, by their rewards.", _flags)
