"""Helper processes that are not forked.

Unlike those of `multiprocessing`, they never run the program's script, so it needs no `__main__` guard. This
module does not import torch: the first call brings what it needs.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .platform.signals import ignore_ctrl_c

#: Whatever is printed as Python starts comes before this line.
_READY = b"cachedata is listening\n"
_START = "import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; from {} import {} as main; main()"
_is_helper = False


def can_start() -> bool:
    """Return whether a helper could be started without running the program over again."""
    return bool(sys.executable) and not (_is_helper or getattr(sys, "frozen", False))


def is_importing() -> bool:
    """Return whether a module is being imported. A helper that needs it would come to this very call."""
    specs = (getattr(module, "__dict__", {}).get("__spec__") for module in list(sys.modules.values()))
    return any(getattr(spec, "_initializing", False) for spec in specs)


def command(main: Callable[[], None]) -> list[str]:
    """Return the command that calls a function in a new process, with this one's `sys.path`."""
    start = _START.format(main.__module__, main.__name__)
    return [sys.executable, "-c", start, *map(os.path.abspath, sys.path)]


class Interpreter:
    """A process that makes calls one at a time, and ends when this one does."""

    def __init__(self) -> None:
        self._process: Any = subprocess.Popen(command(_serve), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._has_answered = False

    def call(self, function: Callable[..., bytes], *arguments: Any) -> bytes:
        """Return what the function returns there. Raises EOFError or OSError if it fails, or is ended."""
        answers = self._process.stdout
        if not self._has_answered and not any(line.endswith(_READY) for line in answers):
            raise EOFError("the helper process did not start")
        self._has_answered = True
        pickle.dump((function, arguments), self._process.stdin, pickle.HIGHEST_PROTOCOL)
        self._process.stdin.flush()
        size = int.from_bytes(head := answers.read(8), "little")
        if len(head) < 8 or len(answer := answers.read(size)) < size:
            raise EOFError("the helper process has ended")
        return answer

    def kill(self) -> None:
        """End the process, and with it the call that another thread may be waiting for."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        for pipe in self._process.stdin, self._process.stdout:
            with suppress(OSError):
                pipe.close()


def _serve() -> None:
    global _is_helper
    _is_helper = True
    ignore_ctrl_c()
    with open(os.dup(0), "rb") as calls, open(os.dup(1), "wb") as answers, open(os.devnull, "r+b") as null:
        os.dup2(null.fileno(), 0)
        os.dup2(2 if sys.stderr else null.fileno(), 1)
        with suppress(EOFError, OSError):
            answers.write(_READY)
            while True:
                answers.flush()
                function, arguments = pickle.load(calls)
                answer = function(*arguments)
                answers.writelines([len(answer).to_bytes(8, "little"), answer])
        os._exit(0)
