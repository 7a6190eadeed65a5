"""The fingerprint of what makes a cache's records, other than the source files' contents."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision.datasets import DatasetFolder

from ...errors import CacheError
from ...introspect.libraries import settings
from ...runtime.hashing import hash_of
from ...storage.sources import Move
from ...tracing.plan import Cut, Plan
from ...tracing.sites import Sites
from ...tracing.transformed_dataset import TransformedDataset, without_added_transform
from ...transforms.registry import is_trusted
from ...transforms.steps import steps_of
from .hasher import ObjectHasher
from .path_uses import only_joins_and_opens, only_opens
from .reads import READ_NAMES, Reads

_FOLDER_PATH = "the folder's path"
_FOLDER_OWN = ("root", "samples", "imgs", "extensions", "transform", "target_transform", "transforms")
#: What ends the label of the part that has a memo as it was before the first read.
_AT_FIRST = "'s first state"
#: By a memo's label: a cache's parts, and what reads for that cache have left in the memo in this process.
_left_by_reads: dict[str, set[tuple[str, str]]] = {}


class _Group(NamedTuple):
    """The hashes of the dataset (`site` is None), of a whole transform (`position` is None) or of one step.

    The position of a transform's own code, for when it is traced into, is -1.
    """

    site: int | None
    position: int | None
    hasher: ObjectHasher


class Fingerprint:
    """Hashes of the dataset and of every step, made before any read. A cache's recipe selects from them.

    We know what is done with CachedDataset's own `transform=`, and with an ImageFolder's. So the recipe
    says only which of their steps are cached, and not whether any follow.
    """

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._large: dict[int, tuple[Any, str]] = {}
        self._chains = _folder_chains(sites)
        self._added = _added_site(sites)
        self._labels = _unique(sites.names)
        self._groups = self._walk()
        #: For each hasher, the parts that a sample may depend on.
        self._read: dict[ObjectHasher, dict[str, str]] = {}
        self._reads: dict[ObjectHasher, Reads] = {}
        #: The contents of what earlier wrappings took for memos.
        self._contents = self._contents_of(self._groups, _left_by_reads)
        #: All that a cache may have recorded. Those of earlier releases have what is not read, too.
        self._parts: dict[str, str] = {}
        for site, position, hasher in self._groups:
            is_whole = site is not None and position is None  # The dataset may use any of it.
            reads = Reads(hasher, "dataset" if site is None else None if is_whole else hasher.roots[0])
            self._reads[hasher], self._read[hasher] = reads, reads.parts()
            self._parts |= hasher.parts | reads.parts(spelled_out=True)
        self._scratch: set[str] = set()
        self._memos: set[str] = set()

    @property
    def is_folder(self) -> bool:
        return self._chains is not None

    @property
    def first_sites(self) -> list[int]:
        """The sites that are known to get the sample's first element, in order."""
        if self._chains is not None:
            return self._chains["transform"]
        return [] if self._added is None else [self._added]

    @property
    def classes(self) -> list[type]:
        """Every class that the dataset and its steps lead to."""
        return [cls for group in self._groups for cls in group.hasher.classes]

    def differences(self, parts: dict[str, str]) -> list[str]:
        """Return the labels of a cache's parts that have another hash now."""
        labels = [
            name for name, part in parts.items() if self._parts.get(name.removesuffix(_AT_FIRST)) != part
        ]
        return [label for label in labels if not self._is_left_by_reads(label, parts)]

    def unrecorded_dict(self, parts: dict[str, str]) -> str | None:
        """Name a dict of the dataset that holds data, and that an earlier release left out as a memo."""
        hasher = self._groups[0].hasher
        labels = (label for label in self._read[hasher] if label in hasher.filled)
        dicts = (label for label in labels if isinstance(hasher.values[label], dict))
        return next((x for x in dicts if parts.keys().isdisjoint((x, x + _AT_FIRST, x + READ_NAMES))), None)

    def _is_left_by_reads(self, label: str, parts: dict[str, str]) -> bool:
        memo = label.removesuffix(_AT_FIRST)
        is_known = memo != label and memo in self._contents
        return is_known and (hash_of(parts), self._contents[memo]) in _left_by_reads[memo]

    def remember_memos(self, parts: dict[str, str]) -> None:
        """Note what reading has put in the memos of a cache's parts, so that the cache still fits them."""
        if memos := {label.removesuffix(_AT_FIRST) for label in parts if label.endswith(_AT_FIRST)}:
            for label, content in self._contents_of(self._walk(), memos).items():
                _left_by_reads.setdefault(label, set()).add((hash_of(parts), content))

    def _contents_of(self, groups: list[_Group], labels: Iterable[str]) -> dict[str, str]:
        return {
            label: ObjectHasher({}).whole(hasher.values[label])
            for *_, hasher in groups
            for label in hasher.values.keys() & labels
        }

    def fits_after(self, move: Move, parts: dict[str, str]) -> bool:
        """Return whether a cache's parts differ only in that the dataset's files have moved.

        The code must do nothing with their paths but join and open them.
        """
        if self.is_folder and not only_opens(without_added_transform(self._sites.dataset).loader):
            return False
        labels = set(self.differences(parts)) - {_FOLDER_PATH}
        if not labels:
            return True
        groups = self._walk(Move(move.new, move.old))
        before = _joined(group.hasher.parts for group in groups)
        return all(before.get(label) == parts[label] for label in labels) and all(
            only_joins_and_opens(hasher, reads, labels & hasher.parts.keys(), move)
            for hasher, reads in self._reads.items()
        )

    def current(self, labels: list[str]) -> dict[str, str]:
        return {label: self._parts[label] for label in labels if label in self._parts}

    def leave_out_scratch(self) -> None:
        """Leave out what reads have changed so far: that is a counter, a memo or a handle, not a setting.

        What held data stays in as it was: one edit in position, or one look into a defaultdict, must not hide
        all other changes to it. So does what has only gained another name. A memo must start as it did here,
        since what is put there beforehand is data.
        """
        for before, after in zip(self._groups, self._walk(), strict=False):
            old, new = before.hasher, after.hasher
            for label, part in old.parts.items():
                is_log = label in old.lengths and new.lengths.get(label, 0) > old.lengths[label]
                is_data = label in old.filled and not is_log
                if new.parts.get(label, part) != part and not is_data and label not in new.aliases:
                    self._scratch.add(label)
                    if not is_log and not _is_counter(old.values[label]):
                        self._memos.add(label)

    def parts(self, plan: Plan, wary: bool) -> dict[str, str]:
        parts = _joined(self._read[hasher] for hasher in self._selected(plan, wary))
        memos = {label + _AT_FIRST: parts[label] for label in sorted(self._memos) if label in parts}
        return {
            name: part for name, part in parts.items() if name.removesuffix(READ_NAMES) not in self._scratch
        } | memos

    def files(self, plan: Plan, wary: bool) -> list[str]:
        """Return the files that are held open or mapped."""
        return sorted({file for hasher in self._selected(plan, wary) for file in hasher.files})

    def cuts(self, plan: Plan) -> dict[str, str]:
        """Return where each transform is cut. Caches with equal parts and cuts have equal records."""
        lossy = {"short_side": self._sites.short_side, "quality": self._sites.quality}
        return self._cuts(plan) | {name: str(value) for name, value in lossy.items() if value}

    def _cuts(self, plan: Plan) -> dict[str, str]:
        sites, chains = self._sites, self._chains or {}
        if sites.traced_into or sites.wide:  # Then we do not know what is done with the results.
            return {self._labels[site]: f"site {site}, seen through" for site in sites.traced_into} | {
                self._labels[site]: _cut_text(site, cut, bool(cut.live)) for site, cut in sorted(plan.items())
            }
        cuts = {
            name: f"{sum(plan[s].at for s in chain if s in plan)} cached" for name, chain in chains.items()
        }
        if not chains or any(site in plan and plan[site].live for site in chains["target_transform"]):
            for site, cut in sorted(plan.items()):
                optional = site == self._added and not chains
                if cut.at or not optional:
                    cuts[self._labels[site]] = _cut_text(site, cut, bool(cut.live) and not optional)
        return cuts

    def _selected(self, plan: Plan, wary: bool) -> Iterator[ObjectHasher]:
        for site, position, hasher in self._groups:
            cut = None if site is None else plan.get(site)
            if site is None:
                yield hasher
            elif site not in self._sites.in_use:
                continue
            elif site in self._sites.traced_into:
                if position == -1 or (position is None and site in self._sites.touched):
                    yield hasher
            elif cut is None or site in self._sites.touched or self._is_kept_whole(site, cut):
                if position is None:  # The dataset may use any of it.
                    yield hasher
            elif position is None or not 0 <= position < len(cut.steps):
                continue
            # After a build that could not tell which step was random, every suspect counts.
            elif position < cut.at or (wary and not is_trusted(cut.steps[position].function)):
                yield hasher

    def _is_kept_whole(self, site: int, cut: Cut) -> bool:
        """Return whether it is a library's Compose that is called with keywords, and so is one step."""
        return cut.joint and len(cut.steps) != len(steps_of(self._sites.transforms[site]))

    def _walk(self, move: Move | None = None) -> list[_Group]:
        group = partial(self._group, move)
        groups = [group(None, None, {**settings(), **self._dataset()})]
        sites = self._sites
        # The doubtful sites have no proxies there, so all of them counts as the dataset's.
        alone = [s for s in range(sites.first_doubtful) if self._chains is None or s not in sites.outer]
        chains = (self._chains or {}) | {self._labels[site]: [site] for site in alone}
        for name, chain in chains.items():
            number = 0
            for site in chain:
                transform = self._sites.transforms[site]
                groups.append(group(site, None, {self._labels[site]: transform}))
                if site in sites.insides:
                    code = {f"{name}[{number}]'s code": sites.working(site).root}
                    groups.append(group(site, -1, code))
                for position, step in enumerate(steps_of(transform)):
                    groups.append(group(site, position, {f"{name}[{number}] {step.name}": step.function}))
                    number += 1
        return groups

    def _group(
        self, move: Move | None, site: int | None, position: int | None, roots: dict[str, Any]
    ) -> _Group:
        hasher = ObjectHasher(self._large, move)
        for label, value in roots.items():
            try:
                hasher.add(label, value)
            except RecursionError:
                raise CacheError(
                    f"The state of {label} is nested too deeply to fingerprint. Keep it in flat lists or "
                    "arrays, or use the memory backend."
                ) from None
        return _Group(site, position, hasher)

    def _dataset(self) -> dict[str, Any]:
        dataset = self._sites.with_proxies()
        if self._chains is None:
            own = dataset if self._added is None else dataset.dataset
            names = self._sites.tested_classes(without_added_transform(self._sites.dataset))
            classes = {"the classes of its transforms": " ".join(names)} if names else {}
            return {"dataset": own, "the number of samples": len(dataset), **classes}
        folder = without_added_transform(dataset)
        rest = object.__new__(type(folder))
        vars(rest).update({name: value for name, value in vars(folder).items() if name not in _FOLDER_OWN})
        root = os.path.join(folder.root, "")
        names = [os.fspath(path) for path, _ in folder.samples]
        relative = [n[len(root) :] if n.startswith(root) else os.path.abspath(n) for n in names]
        return {
            _FOLDER_PATH: os.path.realpath(root),
            "the list of files": hash_of(relative),
            "the list of labels": [label for _, label in folder.samples],
            "dataset": rest,
        }


def _is_counter(value: Any) -> bool:
    """Return whether it is a plain value or a few of them, or an array, as opposed to an empty place."""
    if type(value) in (list, tuple):
        return bool(value) and all(map(_is_counter, value))
    return isinstance(value, int | float | str | bytes | np.generic | np.ndarray | torch.Tensor)


def _joined(all_parts: Iterable[dict[str, str]]) -> dict[str, str]:
    return {label: part for parts in all_parts for label, part in parts.items()}


def _cut_text(site: int, cut: Cut, deferred: bool) -> str:
    flags = [word for word, applies in (("joint", cut.joint), ("deferred", deferred)) if applies]
    return ", ".join([f"site {site}", f"{cut.at} cached", *flags])


def _added_site(sites: Sites) -> int | None:
    """Return the site of CachedDataset's `transform=`, unless the dataset holds the same object."""
    if type(sites.dataset) is not TransformedDataset or sites.uses(sites.dataset.transform) != 1:
        return None
    return sites.outer[-1]


def _folder_chains(sites: Sites) -> dict[str, list[int]] | None:
    """Return the sites that a DatasetFolder's images and labels go through, or None for other datasets."""
    extended = type(sites.dataset) is TransformedDataset
    folder = without_added_transform(sites.dataset)
    methods = ("__getitem__", "__len__")
    if any(getattr(type(folder), name) is not getattr(DatasetFolder, name) for name in methods):
        return None
    paths = [folder.root, *(path for path, _ in folder.samples)]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        return None
    numbers = {id(transform): site for site, transform in enumerate(sites.transforms) if site in sites.outer}
    first = [folder.transform, sites.dataset.transform if extended else None]
    chains = {
        name: [numbers.get(id(transform), -1) for transform in transforms if transform is not None]
        for name, transforms in (("transform", first), ("target_transform", [folder.target_transform]))
    }
    # Assigning a new `transform` leaves the old one in `transforms`, which a DatasetFolder never calls.
    joint = getattr(folder, "transforms", None)
    unused = {numbers.get(id(getattr(joint, name, None))) for name in chains}
    used = [site for chain in chains.values() for site in chain]
    accounted = len(set(used)) == len(used) and -1 not in used and set(numbers.values()) <= {*used, *unused}
    return chains if accounted else None


def _unique(names: list[str]) -> list[str]:
    seen: Counter[str] = Counter()
    labels = []
    for name in names:
        seen[name] += 1
        labels.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return labels
