"""The errors that gabctl raises on purpose. A message names the place, the cause and the way out."""


class GabError(Exception):
    """A run or a check failed."""

    exit_status = 1


class InputError(GabError):
    """The files, flags or settings cannot be used as they are."""

    exit_status = 2
