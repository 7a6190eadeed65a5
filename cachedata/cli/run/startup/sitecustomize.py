"""Runs as each interpreter under `cachedata run` starts, so the ranks that a script spawns are covered too.

It waits for the script to import torch, since a script may first set variables such as OMP_NUM_THREADS.
Other installations of Python that the script starts run it too, and are left alone.
"""

import importlib.util
import json
import os
import sys


class _TorchFinder:
    def __init__(self, options: dict) -> None:
        self._options, self._is_searching = options, False

    def find_spec(self, name: str, *_: object) -> object:
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: object) -> None:
                execute(module)  # type: ignore[arg-type]
                sys.meta_path.remove(self)  # type: ignore[arg-type]
                importlib.import_module("cachedata.cli.run.hooks").install(self._options)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _start() -> None:
    options = json.loads(os.environ.get("CACHEDATA_RUN", "{}"))
    if options.get("prefix") == sys.prefix:
        options.setdefault("pid", os.getpid())  # The first to start is the script's own.
        os.environ["CACHEDATA_RUN"] = json.dumps(options)
        sys.meta_path.insert(0, _TorchFinder(options))  # type: ignore[arg-type]
        if options["json"] and options["pid"] == os.getpid():
            sys.stdout = sys.stderr
    # This module hides the installation's own of its name.
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = this
    else:
        importlib.import_module(__name__)


if __name__ == "sitecustomize":
    _start()
