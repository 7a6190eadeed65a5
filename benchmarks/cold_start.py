"""Seconds from the end of a build to the first batch, in a new process, and what importing adds.

Each workload starts with an empty folder of compiled loops, and then again once its helpers have filled that.
Imports are timed after torch's and torchvision's, with bytecode already written.
"""

import json
import os
import subprocess
import sys
import tempfile
import time


def first_run(name, folder):
    import torch  # noqa: F401
    import torchvision.transforms.v2  # noqa: F401

    marks = [time.perf_counter()]
    import cachedata

    marks.append(time.perf_counter())
    CachedDataset, DataLoader = cachedata.CachedDataset, cachedata.DataLoader
    marks.append(time.perf_counter())
    import psutil
    import workloads

    os.environ.pop("CACHEDATA_KERNELS")  # The other benchmarks wait for their loops.
    cached = CachedDataset(workloads.dataset(name, folder), progress=False)
    built = time.perf_counter()
    next(iter(DataLoader(cached, workloads.BATCH_SIZES[name], shuffle=True, device="cpu")))
    print(json.dumps([time.perf_counter() - built, marks[1] - marks[0], marks[2] - marks[0]]))
    psutil.wait_procs(psutil.Process().children())


def timed(name, folder, loops):
    command = [sys.executable, __file__, "--first-run", name, folder]
    return json.loads(subprocess.check_output(command, env={**os.environ, "NUMBA_CACHE_DIR": loops}))


def main():
    import workloads
    from figures import spread, table

    parser = workloads.parser(__doc__, ("small", "eval", "train", "heavy"))
    parser.add_argument("--rounds", type=int, default=3)
    options, rows, runs = parser.parse_args(), [], []
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_folder(folder, options)
        for name in options.workloads:
            for _ in range(options.rounds):
                with tempfile.TemporaryDirectory() as loops:
                    runs += [timed(name, folder, loops), timed(name, folder, loops)]
            seconds = [run[0] for run in runs[-2 * options.rounds :]]
            rows.append([name, spread(seconds[::2], ".2f"), spread(seconds[1::2], ".2f")])
    print(table(["", "No compiled loops", "With them"], rows))
    for column, statement in enumerate(
        ("import cachedata", "from cachedata import CachedDataset, DataLoader"), 1
    ):
        print(f"{statement}: {spread([run[column] for run in runs], '.3f')}")


if __name__ == "__main__":
    first_run(*sys.argv[2:]) if sys.argv[1:2] == ["--first-run"] else main()
