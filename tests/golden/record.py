"""Writes `recorded/`, if it is absent. Run `python -m tests.golden.record` with the release on the path."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch

from . import cases


def main():
    cases.RECORDED.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        caches = {kind: cases.cache_of_kind(kind, root / kind) for kind in cases.KINDS}
        found = {
            "fingerprints": {name: cases.fingerprint(name, root / name) for name in cases.FINGERPRINTS},
            "files": {kind: cases.files_of(cache) for kind, cache in caches.items()},
            "json keys": cases.json_keys(root / "commands"),
        }
        for kind in ("lmdb", "partial"):
            built = Path(caches[kind].explain().path)
            shutil.copytree(built, cases.RECORDED / kind / built.name)
    (cases.RECORDED / "caches.json").write_text(json.dumps(found, indent=0) + "\n")
    arrays = {name: cases.seeded_batches(name) for name in cases.BATCHES}
    states = {}
    for name in cases.RESUMED:
        states[name], arrays[f"resumed, {name}"] = cases.interrupted(name)
    torch.save(states, cases.RECORDED / "states.pt")
    named = {f"{name}/{n}": array for name, fields in arrays.items() for n, array in enumerate(fields)}
    np.savez_compressed(cases.RECORDED / "batches.npz", **named)


if __name__ == "__main__":
    main()
