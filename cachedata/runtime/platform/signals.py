"""Signals in worker processes, and a program that takes over this process with its signals."""

import signal

from . import system

become = system.become


def ignore_ctrl_c() -> None:
    """Leave Ctrl-C to the parent, which may go on. A terminal or a notebook sends it to the children too."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
