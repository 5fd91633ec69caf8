"""The [grpo] table of a recipe."""

from typing import Annotated, Literal

from msgspec import Meta

from gabctl.train.recipe.declaring import Table, about


class GrpoSettings(Table, frozen=True):
    match: Annotated[
        Literal["exact", "number", "json", "contains"] | None,
        about("as --match; default: what the expected replies call for"),
    ] = None
    reward: Annotated[str, about("a note of --reward and its file's checksum; a recipe never runs code")] = ""
    group_size: Annotated[int, Meta(ge=2, le=1024), about("replies to each question")] = 8
    questions_per_step: Annotated[int, Meta(ge=1, le=4096), about("groups in one update")] = 4
    max_tokens: Annotated[int, Meta(ge=1, le=2**20), about("a reply is cut off here; its trace counts")] = 256
    temperature: Annotated[float, Meta(ge=0.01, le=100), about("for sampling; held-out replies are greedy")] = 0.7
    think: Annotated[bool | None, about("as --think; default: where the expected reply has a trace")] = None
