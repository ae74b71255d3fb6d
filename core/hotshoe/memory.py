"""What a user is told when memory runs out."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from hotshoe.errors import EngineError

# PyTorch tells of it only in the words of a RuntimeError.
_SIGNS = (os.strerror(errno.ENOMEM), "out of memory")


def is_lack_of_memory(error: Exception) -> bool:
    if isinstance(error, ImportError | OSError) and "failed to map segment" in str(error):
        import resource

        # Under `ulimit -v`, a large library does not fit. With no limit, the mount is `noexec`.
        return resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, RuntimeError):
        return any(sign in str(error) for sign in _SIGNS)
    return isinstance(error, MemoryError)


@contextmanager
def lack_of_memory_explained() -> Iterator[None]:
    """For a process's entry point: any allocation may be the one that fails."""
    try:
        yield
    except Exception as error:
        if not is_lack_of_memory(error):
            raise
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise EngineError(
            f"there is not enough memory ({cause}): free some, or use a smaller or quantized model"
        ) from None
