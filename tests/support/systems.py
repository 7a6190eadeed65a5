"""A plugin that skips the tests which need what this system lacks."""

import multiprocessing
import os
import sys

import pytest
import torch

from cachedata.runtime import platform

_get_context = multiprocessing.get_context


def pytest_configure(config):
    config.addinivalue_line("markers", "linux: needs fork, /proc or the like, and is skipped elsewhere")
    config.addinivalue_line("markers", "posix: needs signals, permissions or the like, which Windows lacks")
    if not hasattr(torch.jit, "interface"):
        sys.modules["monai"] = None  # Its import needs that. This makes `importorskip` skip.
    if platform.IS_LINUX:
        # A fork server's children get everything by pickle, as spawned ones do, and need not import torch.
        multiprocessing.set_forkserver_preload(["tests.support.common"])
        return
    contexts = multiprocessing.context._concrete_contexts
    contexts["forkserver"] = contexts["spawn"]
    torch.multiprocessing.get_all_start_methods = lambda: ["spawn", "forkserver"]
    torch.multiprocessing.set_sharing_strategy("file_system")
    multiprocessing.get_context = _context_or_skip


def _context_or_skip(method=None):
    if method == "fork" and sys._getframe(1).f_globals["__name__"].startswith("tests."):
        pytest.skip("needs fork", allow_module_level=True)
    return _get_context(method)


def pytest_runtest_setup(item):
    arguments = item.callspec.params.values() if hasattr(item, "callspec") else ()
    forks = any(type(argument) is str and argument == "fork" for argument in arguments)
    if (forks or item.get_closest_marker("linux")) and not platform.IS_LINUX:
        pytest.skip("needs Linux")
    if item.get_closest_marker("posix") and os.name != "posix":
        pytest.skip("needs POSIX")
