"""Finds the files that C code maps and lets go of within one read. They leave no other trace."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ...introspect.libraries import is_users
from ...runtime.platform import file_use

_MOST_INSTRUCTIONS, _MOST_LISTINGS = 1000, 8


class MapTrace:
    """Looks at the process's maps between the user's instructions, while `counts` says so."""

    def __init__(self, counts: Callable[[], bool]) -> None:
        self._counts = counts
        self._listings: list[set[str]] = []
        self._instructions = 0
        self._pages = 0

    def start(self) -> None:
        self._pages, self._previous = file_use.mapped_pages(), sys.gettrace()
        sys.settrace(self._on_call)

    def stop(self) -> set[str]:
        """Return the files that were mapped meanwhile, and no longer are."""
        sys.settrace(self._previous)
        return set().union(*self._listings) - _mapped() if self._listings else set()

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        if not is_users(frame.f_globals.get("__name__")):
            return None
        frame.f_trace_opcodes = True
        return self._on_instruction

    def _on_instruction(self, frame: FrameType, event: str, _: Any) -> Any:
        if (
            self._instructions < _MOST_INSTRUCTIONS
            and len(self._listings) < _MOST_LISTINGS
            and self._counts()
        ):
            self._instructions += 1
            before, self._pages = self._pages, file_use.mapped_pages()
            if self._pages > before:
                self._listings.append(_mapped())
        return self._on_instruction


def _mapped() -> set[str]:
    return {path for _, path in file_use.mapped_files()}
