"""The workloads through PyTorch's DataLoader, each installed peer, cachedata and the limit, in turns.

Each contender's fastest setting goes into the rounds. Each has its own processes, which are stopped while
another is timed. A run is made of whole warm epochs, from iter() to the last batch, and the loop does nothing
with its batches. Every setting must first yield shuffled float32 NCHW batches with the right pixels. Peers
get decoded images, resized and cropped for eval. One that is not installed is skipped, with how to get it.
"""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import figures
import numpy as np
import workloads
from contenders import CONTENDERS
from contenders.common import CORES, Data
from contenders.process import ContenderProcess
from contenders.report import as_markdown
from torchvision.transforms import Compose

NAMES = ["small", "eval", "train", "heavy"]
VERSIONS = "torch", "torchvision", "pillow", "numba", "monai", "kornia", "nvidia-dali-cuda130"
VERSIONS += "ffcv", "turboloader"


def parse():
    parser = workloads.parser(__doc__, NAMES)
    parser.set_defaults(images=1000)
    parser.add_argument("--contenders", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.6, help="of a run; trying a setting takes half")
    parser.add_argument("--data", type=Path, help="a folder that keeps the JPEGs and stores for next time")
    parser.add_argument("--settings", type=Path, help="an earlier run's JSON, whose settings are used again")
    parser.add_argument("--json", default="build/peers.json", help="where to save the figures")
    options = parser.parse_args()
    if options.rounds < 1 or options.images < 64:
        parser.error("it takes at least 1 round and 64 images")
    return options


def jpegs_in(folder, options):
    """Return the folder of JPEGs, after writing them unless an earlier run did."""
    note, jpegs = folder / "jpegs.json", folder / "jpegs"
    wanted = {"images": options.images, "photos": [photo.name for photo in options.photos or ()]}
    if not jpegs.exists():
        workloads.write_folder(jpegs, options)
        figures.save(wanted, note)
    elif not note.exists() or json.loads(note.read_text()) != wanted:
        sys.exit(f"{jpegs} is unfinished, or is from other --images or --photos. Name another --data folder.")
    return jpegs


def load(folder, options):
    jpegs = None if options.workloads == ["small"] else jpegs_in(folder, options)
    datasets, decoded = {}, {}
    for name in options.workloads:
        dataset = workloads.dataset(name, jpegs)
        dataset.targets = list(range(len(dataset)))
        if name == "small":
            images = dataset.data
        else:
            dataset.samples[:] = [(file, index) for index, (file, _) in enumerate(dataset.samples)]
            is_eval = name == "eval"
            if is_eval not in decoded:
                decoded[is_eval] = decode(dataset, dataset.transform.transforms[:2] if is_eval else [])
            images = decoded[is_eval]
        datasets[name] = Data(name, dataset, images, folder)
    return datasets


def decode(dataset, steps):
    with ThreadPoolExecutor(CORES) as pool:
        return list(pool.map(lambda each: np.array(Compose(steps)(dataset.loader(each[0]))), dataset.samples))


def installed(package):
    try:
        return not package or importlib.util.find_spec(package) is not None
    except ModuleNotFoundError:
        return False


def measure(name, processes, options):
    earlier = json.loads(options.settings.read_text())["workloads"].get(name, {}) if options.settings else {}
    entries = {}
    for key, process in processes.items():
        start = time.perf_counter()
        entries[key] = process.ask("prepare", name, options.seconds / 2, earlier.get(key, {}).get("setting"))
        outcome = next(iter(entries[key].values()))
        print(f"{name}, {key}: {outcome} ({time.perf_counter() - start:.0f} s)", file=sys.stderr)
    os.sync()  # Or the stores would be written back during the runs.
    keys = [key for key in processes if "setting" in entries[key]]
    for turn in range(options.rounds):
        for key in keys[:: -1 if turn % 2 else 1]:  # There and back, so that a drift favours nobody.
            answer = processes[key].ask("run", options.seconds)
            if "rate" in answer:
                entries[key].setdefault("runs", []).append(answer["rate"])
            else:
                entries[key] |= answer
    return entries


def machine():
    versions = {"Python": platform.python_version()}
    for name in VERSIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line for line in lines if line.startswith("model name")]
    processor = models[0].partition(": ")[2] if models else platform.machine()
    return {"cores": CORES, "processor": processor, "versions": versions}


def main():
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stopped contenders cannot end themselves.
    absent = [key for key in options.contenders if not installed(CONTENDERS[key].package)]
    results = dict(machine(), images=options.images, rounds=options.rounds, absent=absent, workloads={})
    with contextlib.ExitStack() as stack:
        folder = options.data or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        datasets, processes = load(folder, options), {}
        for key in (key for key in CONTENDERS if key in options.contenders and key not in absent):
            processes[key] = ContenderProcess(CONTENDERS[key], datasets)
            stack.callback(processes[key].close)
        for name in options.workloads:
            results["workloads"][name] = measure(name, processes, options)
            figures.save(results, options.json)
    print(as_markdown(results))
    return any("failed" in entry for each in results["workloads"].values() for entry in each.values())


if __name__ == "__main__":
    sys.exit(main())
