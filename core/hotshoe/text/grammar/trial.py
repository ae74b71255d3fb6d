"""Compiles each grammar once in a process that may die of it.

A few kilobytes of schema can overflow llguidance's stack, or take all the memory there is.
"""

import pickle
import resource
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from hotshoe.errors import EngineError, RequestError
from hotshoe.text.grammar.compiler import GrammarCompiler, Vocabulary
from hotshoe.text.grammar.limits import MAX_COMPILE_BYTES, MAX_COMPILE_SECONDS, MAX_COMPILE_STACK

_MAX_PROCESSES = 4
_COMMAND = [sys.executable, "-P", "-c", f"from {__name__} import main; main()"]
_TOO_COMPLEX = (
    "the structured output is too complex to compile within the limits of "
    f"{MAX_COMPILE_SECONDS} s, {MAX_COMPILE_BYTES >> 20} MiB and "
    f"{MAX_COMPILE_STACK >> 20} MiB of stack: simplify it"
)


class Trials:
    """Safe to call from several threads. A process is started when none is idle, and kept."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = pickle.dumps(vocabulary)
        self._idle: list[subprocess.Popen[bytes]] = []
        self._turns = threading.Semaphore(_MAX_PROCESSES)
        weakref.finalize(self, _stop, self._idle)

    def fault(self, lark: str) -> str | None:
        """Why the grammar cannot be used, if it cannot."""
        with self._turns:
            process, greeting = self._take_process()
            assert process.stdin and process.stdout
            try:
                process.stdin.write(greeting + pickle.dumps(lark))
                process.stdin.flush()
                fault: str | None = pickle.load(process.stdout)
            except (EOFError, BrokenPipeError):
                status = process.wait()
                _stop([process])
                if status < 0:
                    return _TOO_COMPLEX
                raise EngineError(f"the grammar compiler exited with status {status}") from None
            except BaseException:
                _stop([process])
                raise
            self._idle.append(process)
            return fault

    def _take_process(self) -> tuple[subprocess.Popen[bytes], bytes]:
        """Also what must be sent to it first."""
        with suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:
                _stop([process])
            return process, b""
        process = subprocess.Popen(
            _COMMAND,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is not for it: it ends when its input does.
        )
        return process, self._vocabulary


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        with suppress(BrokenPipeError), process:
            process.kill()


def main() -> None:
    receive = partial(pickle.load, sys.stdin.buffer)
    compiler = GrammarCompiler(receive())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # A lower limit is in force already.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_COMPILE_BYTES, MAX_COMPILE_BYTES))
    threading.stack_size(MAX_COMPILE_STACK)
    with ThreadPoolExecutor(1) as thread, suppress(EOFError):
        while True:
            lark, fault = receive(), None
            # It counts CPU time, so a busy machine refuses nothing more. Its signal is fatal.
            signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_SECONDS)
            try:
                thread.submit(compiler.compile, lark).result()
            except RequestError as error:
                fault = str(error)
            pickle.dump(fault, sys.stdout.buffer)
            sys.stdout.buffer.flush()
