"""Learns from a few samples, each read under several seeds, which of their work recurs."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from types import CodeType, FrameType
from typing import NamedTuple

from ..introspect.libraries import is_library

CallSite = int
#: With no input that came twice, so many equal calls show that a site's arguments are constant.
_FEWEST_CALLS = 3
#: Recurring work is not stored if that takes over this many times the pixels of its input.
_MOST_GROWTH = 2


class Call(NamedTuple):
    site: CallSite
    #: The sample's index, and the number of the seed.
    sample: int
    run: int
    #: What the arguments may depend on without being random, such as the image's size.
    given: Hashable
    arguments: Hashable
    #: The content that it works on, and the sites that this has been through.
    origin: bytes
    after: tuple[CallSite, ...]


class Survey:
    def __init__(self) -> None:
        self.sample = self.run = 0
        self._calls: dict[CallSite, list[Call]] = defaultdict(list)
        #: For each sample and each content, the runs that loaded it.
        self._loaded: dict[tuple[int, bytes], set[int]] = defaultdict(set)
        #: What the sites that could be cached are called.
        self.names: dict[CallSite, str] = {}
        #: The libraries' functions that have loaded something.
        self.loaders: dict[str, None] = {}
        self.has_jpegs = False
        #: The contents of the arrays that were loaded or were made from those, each with the sites since.
        self.made: dict[bytes, tuple[CallSite, ...]] = {}
        #: For calls on real arrays: how many more of them cost more than their hash than did not.
        self._worth: Counter[CallSite] = Counter()
        #: For calls on images: by how many pixels their results exceed what may be stored.
        self._excess: Counter[CallSite] = Counter()
        #: Seconds by line of the user's code.
        self.forcing: dict[str, float] = defaultdict(float)

    def note_load(self, name: str, origin: bytes) -> None:
        self.loaders[name] = None
        self._loaded[self.sample, origin].add(self.run)

    def note_call(
        self, site: CallSite, given: Hashable, arguments: Hashable, origin: bytes, after: tuple[CallSite, ...]
    ) -> None:
        self._calls[site].append(Call(site, self.sample, self.run, given, arguments, origin, after))

    def note_pixels(self, site: CallSite, before: int, after: int) -> None:
        self._excess[site] += after - _MOST_GROWTH * before

    def note_cost(self, site: CallSite, name: str, is_costly: bool) -> None:
        self.names[site] = name
        self._worth[site] += 1 if is_costly else -1

    def note_forcing(self, frame: FrameType | None, top: CodeType, seconds: float) -> None:
        """Charge the user's line, or else the outermost line of a library, on the way from `top` down."""
        line = "its result"
        while frame is not None and frame.f_code is not top:
            module = str(frame.f_globals.get("__name__"))
            if not module.startswith("cachedata.") and frame.f_code.co_filename != "<cachedata>":
                line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                if not is_library(module):
                    break
            frame = frame.f_back
        self.forcing[line if frame else "its result"] += seconds

    def recurring(self) -> frozenset[CallSite]:
        """Return the sites whose calls, and all that led to them, do not depend on the seed."""
        steady = {
            site for site, calls in self._calls.items() if self._excess[site] <= 0 and self._repeats(calls)
        }
        sites = (site for site in steady if self._worth[site] >= 0)
        return frozenset(s for s in sites if all(steady.issuperset(call.after) for call in self._calls[s]))

    def _repeats(self, calls: list[Call]) -> bool:
        made: dict[tuple[int, Hashable], dict[int, set[Hashable]]] = defaultdict(lambda: defaultdict(set))
        runs: dict[tuple[int, bytes], set[int]] = defaultdict(set)
        for call in calls:
            made[call.sample, call.given][call.run].add(call.arguments)
            runs[call.sample, call.origin].add(call.run)
        if any(self._loaded.get(key, seen) != seen for key, seen in runs.items()):
            return False  # It is skipped at random.
        repeated = [list(by_run.values()) for by_run in made.values() if len(by_run) > 1]
        if repeated:
            return all(each == first for first, *others in repeated for each in others)
        # Its files are picked at random. Calls on other files of one size can stand for repeated ones.
        alike: dict[Hashable, list[Hashable]] = defaultdict(list)
        for call in calls:
            alike[call.given].append(call.arguments)
        if sum(len(arguments) - 1 for arguments in alike.values()) >= _FEWEST_CALLS - 1:
            return all(len(set(arguments)) == 1 for arguments in alike.values())
        return len(calls) >= _FEWEST_CALLS and len({call.arguments for call in calls}) == 1
