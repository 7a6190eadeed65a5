"""The fingerprint of what makes a cache's records, other than the source files' contents."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchvision.datasets import DatasetFolder

from ...errors import CacheError
from ...introspect.libraries import settings
from ...runtime.hashing import hash_of
from ...tracing.plan import Cut, Plan
from ...tracing.sites import Sites
from ...tracing.transformed_dataset import TransformedDataset, without_added_transform
from ...transforms.registry import is_trusted
from ...transforms.steps import steps_of
from .hasher import ObjectHasher

_FOLDER_OWN = ("root", "samples", "imgs", "extensions", "transform", "target_transform", "transforms")


class _Group(NamedTuple):
    """The parts of one thing. `site` is None for the dataset, and `place` for a whole transform.

    The place of a transform's own code, for when it is seen through, is -1.
    """

    site: int | None
    place: int | None
    hasher: ObjectHasher


class Fingerprint:
    """Made before the dataset is read, of the dataset and of every step. A recipe selects from that.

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
        self._parts = {label: part for group in self._groups for label, part in group.hasher.parts.items()}
        self._scratch: set[str] = set()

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
        """The labels of a cache's parts that are not so now."""
        return [label for label, part in parts.items() if self._parts.get(label) != part]

    def current(self, labels: list[str]) -> dict[str, str]:
        return {label: self._parts[label] for label in labels if label in self._parts}

    def leave_out_scratch(self) -> None:
        """Call after some reads. What they changed is a counter, a memo or a handle, and not a setting.

        What held data stays in as it was: one edit in place, or one look into a defaultdict, must not hide
        all other changes to it. So does what has only gained another name.
        """
        for before, after in zip(self._groups, self._walk(), strict=False):
            old, new = before.hasher, after.hasher
            for label, part in old.parts.items():
                is_log = label in old.lengths and new.lengths.get(label, 0) > old.lengths[label]
                is_data = label in old.filled and not is_log
                if new.parts.get(label, part) != part and not is_data and label not in new.aliases:
                    self._scratch.add(label)

    def parts(self, plan: Plan, wary: bool) -> dict[str, str]:
        hashers = self._selected(plan, wary)
        return {label: part for w in hashers for label, part in w.parts.items() if label not in self._scratch}

    def files(self, plan: Plan, wary: bool) -> list[str]:
        """Those that are held open or mapped."""
        return sorted({file for hasher in self._selected(plan, wary) for file in hasher.files})

    def cuts(self, plan: Plan) -> dict[str, str]:
        """Where each transform is cut. Caches with equal parts and cuts have equal records."""
        side = self._sites.short_side
        return self._cuts(plan) | ({"short_side": str(side)} if side else {})

    def _cuts(self, plan: Plan) -> dict[str, str]:
        sites, chains = self._sites, self._chains or {}
        if sites.traced_into or sites.wide:  # Then we do not know what is done with the results.
            return {self._labels[site]: f"site {site}, seen through" for site in sites.traced_into} | {
                self._labels[site]: _words(site, cut, bool(cut.live)) for site, cut in sorted(plan.items())
            }
        cuts = {
            name: f"{sum(plan[s].at for s in chain if s in plan)} cached" for name, chain in chains.items()
        }
        if not chains or any(site in plan and plan[site].live for site in chains["target_transform"]):
            for site, cut in sorted(plan.items()):
                optional = site == self._added and not chains
                if cut.at or not optional:
                    cuts[self._labels[site]] = _words(site, cut, bool(cut.live) and not optional)
        return cuts

    def _selected(self, plan: Plan, wary: bool) -> Iterator[ObjectHasher]:
        for site, place, hasher in self._groups:
            cut = None if site is None else plan.get(site)
            if site is None:
                yield hasher
            elif site not in self._sites.in_use:
                continue
            elif site in self._sites.traced_into:
                if place == -1 or (place is None and site in self._sites.touched):
                    yield hasher
            elif cut is None or site in self._sites.touched:
                if place is None:  # The dataset may use any of it.
                    yield hasher
            elif place is None or not 0 <= place < len(cut.steps):
                continue
            # After a build that could not tell which step was random, every suspect counts.
            elif place < cut.at or (wary and not is_trusted(cut.steps[place].function)):
                yield hasher

    def _walk(self) -> list[_Group]:
        groups = [self._group(None, None, {**settings(), **self._dataset()})]
        sites = self._sites
        # The doubtful sites have no stand-ins there, so all of them counts as the dataset's.
        alone = [s for s in range(sites.first_doubtful) if self._chains is None or s not in sites.outer]
        chains = (self._chains or {}) | {self._labels[site]: [site] for site in alone}
        for name, chain in chains.items():
            number = 0
            for site in chain:
                transform = self._sites.transforms[site]
                groups.append(self._group(site, None, {self._labels[site]: transform}))
                if site in sites.insides:
                    groups.append(
                        self._group(site, -1, {f"{name}[{number}]'s code": sites.working(site).root})
                    )
                for place, step in enumerate(steps_of(transform)):
                    groups.append(self._group(site, place, {f"{name}[{number}] {step.name}": step.function}))
                    number += 1
        return groups

    def _group(self, site: int | None, place: int | None, roots: dict[str, Any]) -> _Group:
        hasher = ObjectHasher(self._large)
        for label, value in roots.items():
            try:
                hasher.add(label, value)
            except RecursionError:
                raise CacheError(
                    f"The state of {label} is nested too deeply to fingerprint. Keep it in flat lists or "
                    "arrays, or use the memory backend."
                ) from None
        return _Group(site, place, hasher)

    def _dataset(self) -> dict[str, Any]:
        dataset = self._sites.with_proxies()
        if self._chains is None:
            own = dataset if self._added is None else dataset.dataset
            return {"dataset": own, "the number of samples": len(dataset)}
        folder = without_added_transform(dataset)
        rest = object.__new__(type(folder))
        vars(rest).update({name: value for name, value in vars(folder).items() if name not in _FOLDER_OWN})
        root = os.path.join(folder.root, "")
        names = [os.fspath(path) for path, _ in folder.samples]
        return {
            "the folder's path": os.path.realpath(root),
            "the list of files": hash_of(
                [n[len(root) :] if n.startswith(root) else os.path.abspath(n) for n in names]
            ),
            "the list of labels": [label for _, label in folder.samples],
            "dataset": rest,
        }


def _words(site: int, cut: Cut, deferred: bool) -> str:
    return f"site {site}, {cut.at} cached" + ", joint" * cut.joint + ", deferred" * deferred


def _added_site(sites: Sites) -> int | None:
    """That of CachedDataset's `transform=`, unless the dataset has the same object."""
    if type(sites.dataset) is not TransformedDataset or sites.uses(sites.dataset.transform) != 1:
        return None
    return sites.outer[-1]


def _folder_chains(sites: Sites) -> dict[str, list[int]] | None:
    """The sites that a DatasetFolder's images and labels go through. None for any other dataset."""
    extended = type(sites.dataset) is TransformedDataset
    folder = without_added_transform(sites.dataset)
    methods = ("__getitem__", "__len__")
    if any(getattr(type(folder), name) is not getattr(DatasetFolder, name) for name in methods):
        return None
    if not isinstance(folder.root, str | os.PathLike) or not all(
        isinstance(path, str | os.PathLike) for path, _ in folder.samples
    ):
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
