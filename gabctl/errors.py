"""The errors that gabctl raises on purpose. A message names the place, the cause and the way out."""

import errno
import re
import resource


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


# How the loader, Python's threads, C++, MLX and Arrow say that they got no memory, where that is no MemoryError.
_NO_MEMORY = re.compile(
    r"failed to map segment|cannot map zero-fill|(cannot|unable to|failed to) allocate|bad_alloc|out of memory"
    r"|can't start new thread|failed to launch worker thread",
    re.IGNORECASE,
)


def address_space_advice() -> str | None:
    """What to say on running out of memory under `ulimit -v`. None if there is no such limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return None
    return (
        f"`ulimit -v` allows {limit / 1e6:,.0f} MB of address space, in which libraries, threads and mapped files "
        "count in full. Raise that limit."
    )


def out_of_memory(error: BaseException) -> GabError | None:
    """The error to report in this one's place, if it or any that led to it came from a lack of memory."""
    advice = address_space_advice()
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, GabError):
        # A compiled module that runs out while it loads often fails without saying why, which is a SystemError.
        if isinstance(cause, MemoryError) or _NO_MEMORY.search(str(cause)) or (advice and type(cause) is SystemError):
            return GabError(f"out of memory: {advice or 'close other programs, or use a smaller model or batch.'}")
        cause = cause.__cause__ or cause.__context__
    return None
