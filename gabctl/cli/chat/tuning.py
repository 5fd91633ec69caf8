"""Telling the user that a model cannot chat, or never learnt to."""

import shlex

from gabctl.cli import output
lazy from gabctl.formats import LoadedModel
lazy from gabctl.infer.conversation import require_chat


def check_chats(model: LoadedModel, name: str) -> None:
    generate = f"gabctl generate -m {shlex.quote(name)} PROMPT"
    require_chat(model.vocabulary, name, f"Continue a text with: {generate}")
    if model.tuned_to_chat is False or model.vocabulary.template.improvised:
        output.warn(
            f"{name} was never tuned to chat, so it will go on with your text rather than answer it.\n"
            f"  To continue a text: {generate}\n"
            f"  To teach it to chat: gabctl finetune --from {shlex.quote(name)} --data CHATS"
        )
