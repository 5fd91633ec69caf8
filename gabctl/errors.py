"""The errors that gabctl raises on purpose. A message names the place, the cause and the way out."""

import errno


class GabError(Exception):
    """A run or a check failed."""

    exit_status = 1


class InputError(GabError):
    """The files, flags or settings cannot be used as they are."""

    exit_status = 2


class FileChangedError(GabError):
    """A file that is read in place was overwritten or truncated. Whatever was just computed from it is void."""


def check_version(source: object, found: int, newest: int) -> None:
    """Refuse a file of one of gabctl's own formats that a later release wrote, since this one could misread it."""
    if found > newest:
        raise InputError(f"{source} has format version {found}, and this gabctl reads up to {newest}. Upgrade gabctl.")


_BAD_PATHS: dict[int | None, str] = {
    errno.ENOENT: "Check the path.",
    errno.EEXIST: "Choose another output.",
    errno.EISDIR: "Name a file.",
    errno.ENOTDIR: "Check the path.",
    errno.ELOOP: "Check the link.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
    errno.EACCES: "Check its permissions and its folder's.",
    errno.EPERM: "Check its permissions and its folder's.",
    errno.EROFS: "Choose another output.",
}


def explained(error: OSError) -> GabError:
    """The system's error, with its way out."""
    cause = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    return InputError(f"{cause} {_BAD_PATHS[error.errno]}") if error.errno in _BAD_PATHS else GabError(cause)
