"""Data that does not fit: the train workload from JPEGs that are kept encoded, on a folder of photographs."""

import argparse
import gc
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path

import large
import numpy as np
import peers
import torch
import workloads
from contenders import CONTENDERS, Contender
from contenders.common import CORES, Data
from contenders.process import ContenderProcess
from figures import spread, table
from on_disk import in_new_process
from PIL import Image
from torch.utils import data
from torchvision import transforms

from cachedata import CachedDataset, DataLoader, stochastic
from cachedata.builder.build import planning
from cachedata.builder.estimate import estimate
from cachedata.builder.probing import probe
from cachedata.cli.bench.workloads import with_tail
from cachedata.runtime.sizes import format_bytes

_BATCH = workloads.BATCH_SIZES["train"]
_SMALL = {"short_side": 256, "quality": 90}


def linked(files, folder, copies=1):
    """Return the train workload on links to the files. A sample's label is its index."""
    (folder / "all").mkdir(parents=True)
    for index, file in enumerate(files * copies):
        (folder / "all" / f"{index:08}.jpg").symlink_to(file.resolve())
    dataset = workloads.dataset("train", folder)
    dataset.samples[:] = [(file, index) for index, (file, _) in enumerate(dataset.samples)]
    dataset.targets = list(range(len(dataset)))
    return dataset


def caches(files):
    """Return the options of each kind of cache."""
    raw = 0
    for file in files:
        with Image.open(file) as image:
            raw += 3 * image.width * image.height
    return {
        "Raw": {},
        "A budget of a half": {"max_bytes": raw // 2},
        '`compression="jpeg"`': {"compression": "jpeg"},
        "A budget of a tenth": {"max_bytes": raw // 10},
        "`short_side=256, quality=90`": _SMALL,
    }


def cached(dataset, **options):
    return CachedDataset(dataset, progress=False, **options)


def epochs(files, options, scratch):
    dataset = linked(files, scratch / "jpegs")
    given = {"train": Data("train", dataset, peers.decode(dataset, [transforms.Resize(256)]), scratch)}
    contenders = [
        CONTENDERS["stock"],
        Contender("TurboLoader, from the JPEGs", "turboloader", "turboloader"),
        Contender("FFCV, JPEGs of short side 256 and quality 90", "ffcv", "ffcv", arguments=(90,)),
        *(Contender(name, "ours", arguments=("memory", own)) for name, own in caches(files).items()),
        Contender('`compression="zstd"`', "ours", arguments=("zarr", {"compression": "zstd"})),
        *(
            Contender(f"{name}, recorded", "ours", arguments=("memory", own, "recorded"))
            for name, own in list(caches(files).items())[:3]
        ),
    ]
    with ExitStack() as stack:
        processes = {}
        for contender in contenders:
            if peers.installed(contender.package) and options.only in contender.title:
                processes[contender.title] = ContenderProcess(contender, given)
                stack.callback(processes[contender.title].close)
        entries = peers.measure("train", processes, options)
    rates = {name: entry["runs"] for name, entry in entries.items() if "runs" in entry}
    first = np.array(next(iter(rates.values())))
    rows = [(name, spread(each), spread(each / first, ".1f")) for name, each in rates.items()]
    print(table(("", "Samples a second", "Times the first, round by round"), rows))


def _build(dataset, options):
    made, seconds = large.timed(cached, dataset, **options)
    return seconds, made.explain().nbytes


def _stock_epoch(dataset):
    loader = data.DataLoader(dataset, _BATCH, True, num_workers=CORES, persistent_workers=True)
    large.epoch(loader)
    return large.timed(large.epoch, loader)[1]


def _estimate(dataset, options):
    with planning(dataset, options.get("short_side"), True, options.get("quality")) as planner:
        probe(planner, skip=False)
        compression = "jpeg" if "quality" in options else options.get("compression")
        return len(dataset) * estimate(planner, planner.plan(), None, 0, compression).mean


def builds(files, options, scratch):
    """Each build is a new process's first, with the compiled loops on disk."""
    dataset, kinds = linked(files, scratch), caches(files)
    kinds = {name: own for name, own in kinds.items() if not own or options.only in name}
    in_new_process(_build, data.Subset(dataset, range(8)), _SMALL)
    stock, runs = [], {name: [] for name in kinds}
    for _ in range(options.rounds):
        stock.append(in_new_process(_stock_epoch, dataset))
        for name, own in kinds.items():
            runs[name].append(in_new_process(_build, dataset, own))
    rows, raw = [], runs["Raw"][0][1]
    for name, own in kinds.items():
        seconds, (nbytes, *_) = np.array(runs[name]).T
        error = "" if "max_bytes" in own else f"{in_new_process(_estimate, dataset, own) / nbytes - 1:+.1%}"
        size = f"{format_bytes(nbytes)}, {nbytes / raw:.1%}"
        rows.append((name, size, error, spread(seconds, ".1f"), spread(seconds / stock, ".2f")))
    print(f"The files take {format_bytes(sum(file.stat().st_size for file in files))}.")
    print(f"A stock epoch with {CORES} workers takes {spread(stock, '.2f')} s.\n")
    print(
        table(("", "Size, and its share of raw", "The estimate's error", "Build, s", "In stock epochs"), rows)
    )


def _costs(dataset, rounds):
    """Return the build's seconds, the cache's bytes, and each warm epoch's seconds and private memory."""
    large.epoch(DataLoader(cached(data.Subset(dataset, range(8)), compression="jpeg"), device="cpu"))
    before = large.private_memory()
    made, build = large.timed(cached, dataset, compression="jpeg")
    loader, seconds, held = DataLoader(made, _BATCH, True, device="cpu"), [], []
    large.epoch(loader)
    for _ in range(rounds):
        seconds.append(large.timed(large.epoch, loader)[1])
        gc.collect()
        held.append(large.private_memory() - before)
    return build, made.explain().nbytes, np.array(seconds), held


def growth(files, options, scratch):
    rows = []
    for copies in (1, 10):
        count = copies * len(files)
        dataset = linked(files, scratch / str(copies), copies)
        build, nbytes, seconds, held = in_new_process(_costs, dataset, options.rounds)
        memory = " \N{RIGHTWARDS ARROW} ".join(map(format_bytes, (held[0], held[-1])))
        each = f"{1e3 * build / count:.2f}", spread(1e3 * seconds / count, ".3f")
        rows.append((f"{count:,}", format_bytes(nbytes), *each, memory))
    head = "Samples", "Cache", "Build, ms a sample", "Epoch, ms a sample", "Other memory, first to last epoch"
    print(table(head, rows))


def disk(files, options, scratch):
    """Epochs that come from the disk, with and without reading ahead."""
    dataset, root = linked(files, scratch / "jpegs", 4), scratch / "root"
    in_new_process(lambda: len(cached(dataset, path=root, compression="jpeg")))
    stored = [path for path in sorted(root.rglob("*")) if path.is_file() and path.stat().st_size]
    runs = {"ours": [], "faults": []}
    for _ in range(options.rounds):
        for way, each in runs.items():
            each.append(
                in_new_process(large.cold_and_warm, root, stored, dataset.transform, _BATCH, way, False)
            )
    cold, warm = len(dataset) / np.array(runs["ours"]).T
    unaided = len(dataset) / np.array(runs["faults"])[:, 0]
    head = "From the disk", "The same without reading ahead", "From the page cache"
    print(f"Samples a second:\n\n{table(head, [map(spread, (cold, unaided, warm))])}")


def accuracy(files, options, scratch):
    """The files must cover all classes, and have names that start with WordNet ids, as in ImageNet."""
    import timm

    torch.set_num_threads(CORES)
    names = [file.name.partition("_")[0] for file in files]
    truth = torch.from_numpy(np.unique(names, return_inverse=True)[1])
    model = timm.create_model(options.model, pretrained=True).eval().to(memory_format=torch.channels_last)
    dataset, rows, exact = linked(files, scratch), [], None
    # Marked, so that what is stored is the whole photograph, as it is for training.
    dataset.transform = stochastic(with_tail(transforms.Resize(256), transforms.CenterCrop(224)))
    for quality in (None, 90, 75, 50):
        made = cached(dataset, short_side=256, quality=quality, num_workers=0)
        with torch.inference_mode():
            answers = torch.cat([model(images).argmax(1) for images, _ in DataLoader(made, 25, device="cpu")])
        right, exact = answers == truth, answers == truth if exact is None else exact
        lost, won = int((exact & ~right).sum()), int((right & ~exact).sum())
        size = format_bytes(made.explain().nbytes)
        rows.append((quality or "none", size, f"{right.double().mean():.1%}", lost, won))
    print(table(("`quality`", "Cache", "Top-1", "Newly wrong", "Newly right"), rows))


def main():
    parts = {part.__name__: part for part in (epochs, builds, growth, disk, accuracy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="about 1,000 JPEGs, such as one of each of ImageNet's classes"
    )
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument(
        "--only", default="", help="a text that the names of the loaders and caches must have"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.8, help="of a run")
    parser.add_argument("--model", default="resnet18.a1_in1k", help="timm's name for it")
    parser.set_defaults(settings=None)
    options = parser.parse_args()
    files = sorted(file for file in options.folder.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg"))
    if len(files) < _BATCH:
        parser.error(f"{options.folder} has fewer than {_BATCH} JPEGs")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stopped contenders cannot end themselves.
    torch.set_num_threads(1)  # Runs are forked, and OpenMP's threads do not survive that.
    for name in (name for name in parts if name in options.parts):
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](files, options, Path(scratch))


if __name__ == "__main__":
    main()
