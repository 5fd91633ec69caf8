"""What the user says about a corpus."""

import dataclasses
from collections.abc import Iterable, Mapping

from gabctl.errors import InputError
from gabctl.tokenizer import ROLES

HELD_OUT_NAMES = ("test", "testing", "validation", "valid", "val", "dev", "eval", "evaluation")


@dataclasses.dataclass(frozen=True)
class Reading:
    """How a corpus is read."""

    chat: bool | None = False  # None takes documents and conversations alike
    field: str | None = None
    roles: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)
    skip_bad: bool = False
    prompt_fields: tuple[str, ...] = ()
    reply_field: str | None = None
    include: tuple[str, ...] = ()  # patterns for the files of a folder
    exclude: tuple[str, ...] = ()
    replies: bool = True  # False reads questions, which may lack their replies
    pairs: bool = False  # True reads a chosen and a rejected reply from each record
    whole: bool = False  # True keeps each record beside its question, and reads no field as a reply
    training: bool = False  # True leaves out the records that say they are of a held-out split

    def __post_init__(self) -> None:
        if self.field is not None and (self.prompt_fields or self.reply_field is not None):
            raise InputError(
                "--field names a whole text or conversation, so it cannot go with --prompt-field or --reply-field. "
                "Leave out one or the other."
            )
        if self.reply_field in self.prompt_fields:
            raise InputError(f'--prompt-field and --reply-field both name "{self.reply_field}". Name two fields.')


def parse_roles(pairs: Iterable[str] | None) -> dict[str, str]:
    """The mapping that `THEIRS=OURS` arguments give."""
    roles = {}
    for pair in pairs or ():
        theirs, _, ours = pair.lower().rpartition("=")
        if not theirs or ours not in ROLES:
            raise InputError(f"--role {pair}: write THEIRS=OURS, where OURS is one of {', '.join(ROLES)}.")
        roles[theirs] = ours
    return roles
