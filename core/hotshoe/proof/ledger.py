"""Verdicts in the user's cache folder, and notes of the proofs that a process did not survive."""

import faulthandler
import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec
from filelock import FileLock

from hotshoe.spec import cache_root

logger = logging.getLogger("hotshoe")

_LOCK_SECONDS = 300
_HANG_SECONDS = 300
"""Far longer than compiling a kernel takes."""
_HUNG = "proof hung\n"
_CRASH = "Fatal Python error: "
"""How `faulthandler` starts its report."""


class Finding(msgspec.Struct, frozen=True):
    status: Literal["passed", "failed", "unproved"]
    reason: str = ""


class Ledger:
    """A folder that cannot be used costs only time: the proofs then run at every start."""

    def __init__(self) -> None:
        self._folder = cache_root() / "proofs"
        self._warned = False

    def read(self, key: str) -> Finding | None:
        """None if it is absent or damaged."""
        with suppress(OSError, ValueError, msgspec.DecodeError):
            return msgspec.json.decode(self._path(key, "json").read_bytes(), type=Finding)
        return None

    def write(self, key: str, finding: Finding) -> None:
        with self._if_possible():
            # No part of an entry is valid JSON, so a torn one reads as absent.
            self._path(key, "json").write_bytes(msgspec.json.encode(finding))

    @contextmanager
    def lock(self, key: str) -> Iterator[bool]:
        """Wait for any other process that is at this proof. Yields whether the lock is held."""
        with ExitStack() as stack:
            held = False
            with self._if_possible():
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                stack.enter_context(FileLock(self._path(key, "lock"), timeout=_LOCK_SECONDS))
                held = True
            yield held

    def read_death(self, key: str) -> Finding | None:
        """Under the lock: a failure, if this proof has crashed or hung a process.

        A kill alone says nothing of the kernel: a supervisor or a lack of memory may repeat it.
        """
        try:
            notes = self._path(key, "begun").read_text("utf-8", errors="replace")
        except OSError:
            return None
        if signal := notes.partition(_CRASH)[2].partition("\n")[0]:
            return Finding("failed", f"crashed the process: {signal}")
        if _HUNG in notes:
            return Finding("failed", f"hung for over {_HANG_SECONDS} s")
        return None

    def was_cut_short(self, key: str) -> bool:
        """Under the lock: whether a process has ended during this proof."""
        return self._path(key, "begun").exists()

    @contextmanager
    def attempt(self, key: str) -> Iterator[None]:
        """Under the lock: trade any verdict for a note, which stays if the process dies in here."""
        path = self._path(key, "begun")
        with ExitStack() as stack:
            with self._if_possible():
                self._path(key, "json").unlink(missing_ok=True)
                notes = stack.enter_context(path.open("ab", buffering=0))
                stack.callback(self._if_possible()(path.unlink))
                note_hang = self._if_possible()(notes.write)
                watchdog = threading.Timer(_HANG_SECONDS, note_hang, [_HUNG.encode()])
                watchdog.daemon = True
                watchdog.start()
                stack.callback(watchdog.join)
                stack.callback(watchdog.cancel)
                # One that the user enabled stays theirs.
                if not faulthandler.is_enabled():
                    faulthandler.enable(notes, all_threads=False)
                    stack.callback(faulthandler.disable)
            yield

    def _path(self, key: str, suffix: str) -> Path:
        return self._folder / f"{key}.{suffix}"

    @contextmanager
    def _if_possible(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._warned:
                logger.warning("Proofs cannot be cached (%s): set HOTSHOE_CACHE_DIR", error)
            self._warned = True
