"""Opening the model that `--teacher` names, and checking that a student can learn from it."""

from msgspec.structs import replace

from gabctl.errors import InputError
from gabctl.formats import find_model, fingerprint, load_model, read_model, weight_bytes
from gabctl.model import Transformer
from gabctl.tokenizer import Vocabulary
from gabctl.train.recipe.schema import TrainSettings

# At a half, the data's own token stays the likeliest of the targets, even in a reply that the teacher gets wrong.
_TEXT_SHARE, _REPLY_SHARE = 0.9, 0.5


class Teacher:
    def __init__(self, name: str, student: Vocabulary | None, *, dry: bool) -> None:
        path = find_model(name)
        self.path, stored = path.parent.resolve() / path.name, read_model(path)
        if stored.vocabulary is None:
            raise InputError(f"the teacher {name} has no vocabulary. Give it its own with `gabctl convert --vocab`.")
        if student and student.fingerprint != stored.vocabulary.fingerprint:
            raise InputError(
                f"the teacher {name} has another vocabulary ({stored.vocabulary.size:,} ids) than the student"
                f" ({student.size:,} ids), so their predictions cannot be compared. Have it write the training data"
                " instead, with `gabctl generate --chat`."
            )
        self._context, self.bytes = stored.config.context, weight_bytes(stored.config, stored.dtype)
        self.fingerprint = "" if dry else fingerprint(stored)

    def settled(self, settings: TrainSettings, *, replies: bool) -> TrainSettings:
        """The settings with the teacher's, once the rows are known."""
        if (row := max(settings.longest_context, settings.longest_row)) > self._context:
            raise InputError(
                f"the teacher's context is {self._context:,} tokens, and the run's rows have up to {row:,}."
                f" Shorten them with --set 'train.context_schedule=[[0.0, {self._context}]]'."
            )
        share = settings.teacher_share or (_REPLY_SHARE if replies else _TEXT_SHARE)
        return replace(settings, teacher=str(self.path), teacher_share=share)

    def load(self) -> Transformer:
        return load_model(self.path).transformer
