"""Runs as each interpreter that a test starts comes up."""

import gc
import os
import sys

# Collections take a sixth of torch's import.
gc.set_threshold(50_000, 20, 20)


def _hide_the_kernels_folders(event, arguments):
    if event not in ("open", "os.listdir") or not str(arguments[0]).startswith(("/proc/", "/sys/")):
        return
    frame = sys._getframe(1)
    while frame.f_globals["__name__"].startswith("pathlib"):
        frame = frame.f_back
    if frame.f_globals["__name__"].startswith("cachedata."):  # psutil has other means on macOS.
        raise FileNotFoundError(2, "No such file or directory", arguments[0])


def _simulate_macos():
    """Take away what Linux has and macOS lacks, and leave spawn as the only way to start a process."""
    from multiprocessing import context

    from cachedata.runtime import platform

    platform.IS_LINUX = False
    for name in "fork", "memfd_create", "sched_getaffinity", "sched_setaffinity":
        vars(os).pop(name, None)
    contexts = context._concrete_contexts
    contexts["forkserver"] = context._default_context._default_context = contexts["spawn"]
    del contexts["fork"]
    sys.addaudithook(_hide_the_kernels_folders)


if os.environ.get("CACHEDATA_TEST_SYSTEM") == "macos" and hasattr(os, "fork"):
    _simulate_macos()
