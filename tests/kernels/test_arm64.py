"""The loops are portable: what numba makes of each one compiles for arm64."""

import os
import re
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
from numba.core.dispatcher import Dispatcher
from torchvision import transforms as v1

from cachedata.cli.check import cases
from cachedata.jpeg import codec
from cachedata.kernels.boxes import cut_out
from cachedata.kernels.cpu import kernel_set
from cachedata.kernels.cpu.disk_cache import LoopCache
from cachedata.kernels.primitives import Images, Window
from tests.support.common import Listed, augmentation, cache, loader, pictures, run_python

TRIPLE = "arm64-apple-macosx11.0.0"


def loops():
    modules = [module for name, module in sys.modules.items() if name.startswith("cachedata.")]
    found = {value for module in modules for value in vars(module).values() if isinstance(value, Dispatcher)}
    return {loop for loop in found if isinstance(loop._cache, LoopCache)}


def copy_a_box():
    def allocate(count, dtype=torch.uint8):
        return torch.zeros(count, dtype=dtype)

    images = Images.packed(sizes := np.full((2, 1), 4), 3, False, torch.uint8, allocate)
    cut_out(images, Window.copy_of(sizes, torch.uint8), allocate)[2](0, 1)


@pytest.mark.slow
def test_loops_without_the_processors_extensions(tmp_path):
    """They take the path that arm64 does, which for bicubic is another. So its pixels are checked too."""
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_OPT": "0", "NUMBA_CACHE_DIR": str(tmp_path)}
    files = __file__, Path(__file__).with_name("test_pil_primitives.py")
    options = "-qx", "-p", "no:cacheprovider", "-k", "compiles or (cpu and (cubic or warp))"
    result = run_python("-m", "pytest", *options, *files, timeout=600, **generic)
    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout


@pytest.mark.skipif(os.environ.get("NUMBA_CPU_NAME") != "generic", reason="the test above runs it")
def test_every_loop_compiles_for_arm64(monkeypatch, one_probe):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine("apple-m1", opt=1, codemodel="default")
    for case in {case.name: case for case in reversed(cases.primitives())}.values():
        list(loader(cache(case.dataset()), 6))
    monkeypatch.setattr(kernel_set, "STREAMS", True)
    monkeypatch.setattr(kernel_set, "_STREAMED", 0)
    (padded := augmentation()).transforms[0].size = 16, 16
    list(loader(cache(Listed(pictures(), padded)), 6))
    list(loader(cache(Listed(pictures(), v1.Compose([v1.RandomInvert(), np.array]))), 6))
    codec.load_loops()
    copy_a_box()

    for loop in loops():
        assert loop.overloads, f"Nothing here runs {loop.py_func.__module__}.{loop.__name__}"
        code = str(next(iter(loop.overloads.values())).library._get_module_for_linking())
        # The x86 back end has been over this code, and left that in place of numba's count of references.
        code = code.replace("llvm.x86.atomic.sub.cc", "count_down")
        assert not re.search(r'llvm\.x86\.|\basm [a-z ]*"', code), loop
        module = llvm.parse_assembly(re.sub(r'"(target|tune)-(cpu|features)"="[^"]*"', "", code))
        module.triple, module.data_layout = TRIPLE, str(machine.target_data)
        # Mach-O's magic number for 64 bits, and its number for the processor.
        assert machine.emit_object(module)[:8] == bytes.fromhex("cffaedfe0c000001"), loop
