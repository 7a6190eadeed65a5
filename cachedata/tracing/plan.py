"""The outcome of a split: where each transform is cut, and how to run what was left."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

from ..records.decode import Decoder
from ..records.layout import Record, Schema
from ..transforms.steps import Arguments, Chain, Step

#: The reason of a step that is live only because of its place.
FOLLOWS = "follows a live step"


class _Mark(Enum):
    UNSTORED = 0


#: In a cache in memory, this stands for a sample that cannot be stored, and is read from the dataset.
UNSTORED = Record(Schema("record", 0, (Schema("const", _Mark.UNSTORED),)), b"")


class Unsplittable(Exception):
    """No cut gives this dataset's own results. The message is the cause."""

    def __init__(self, cause: str, fix: str, inside: int | None = None) -> None:
        """`inside` is the site that was being traced into, if the cause lies in its code."""
        super().__init__(cause)
        self.fix, self.inside = fix, inside

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.fix, self.inside)


class UnstorableSample(Unsplittable):
    """A probe holds what no record can."""


@dataclass(frozen=True)
class Cut:
    """One transform, cut in two."""

    name: str
    steps: tuple[Step, ...]
    #: How many steps are cached.
    at: int
    #: For each step, why it is on its side of the cut.
    reasons: tuple[str, ...]
    #: For each step, why it has no batched rule, if it has none.
    fallback_reasons: tuple[str | None, ...]
    #: Whether it is called with several arguments, or by keyword. Then its stored input is `(args, kwargs)`.
    joint: bool = False
    #: The length of its result, for a dataset that unpacks it.
    length: int | None = None
    #: Cached steps that draw, and were marked deterministic.
    frozen: frozenset[int] = frozenset()
    #: The keys of its result, for a dataset that goes through its items.
    keys: tuple[Any, ...] | None = None
    #: What cannot be stored, if that alone keeps a step live.
    unstorable: str | None = None
    #: Whether the dataset calls it inside a `try`, or goes on to test for None.
    is_guarded: bool = False
    #: Why no step is batched, and each sample goes through all of its steps before the next, if so.
    whole_because: str | None = None

    @property
    def cached(self) -> tuple[Step, ...]:
        return self.steps[: self.at]

    @property
    def live(self) -> tuple[Step, ...]:
        return self.steps[self.at :]


class Plan(Mapping[int, Cut]):
    """The cut of each site, by its number. It is immutable. A site that no sample has called has no cut."""

    __slots__ = ("_cuts",)

    def __init__(self, cuts: Mapping[int, Cut] | None = None) -> None:
        self._cuts = dict(cuts or {})

    def __getitem__(self, site: int) -> Cut:
        return self._cuts[site]

    def __iter__(self) -> Iterator[int]:
        return iter(self._cuts)

    def __len__(self) -> int:
        return len(self._cuts)

    @property
    def freezes_randomness(self) -> bool:
        """Whether a cached step draws. Then the samples differ from the dataset's, at the user's wish."""
        return any(cut.frozen for cut in self.values())

    @property
    def outline(self) -> dict[int, tuple[Any, ...]]:
        """What two plans have in common if they cache the same."""
        return {site: (cut.at, cut.joint, cut.frozen) for site, cut in self.items()}

    @property
    def steps(self) -> list[Step]:
        return [step for cut in self.values() for step in cut.steps]

    @property
    def live(self) -> list[Step]:
        return [step for cut in self.values() for step in cut.live]


def replay(schema: Schema, open_record: Callable[[Any], Decoder], plan: Plan, chain: Chain) -> Any:
    """Return a record's sample: run the live steps of each deferred call, and fill in the result refs.

    A record's children are the deferred calls, in order, and then the sample.
    """
    results: list[Any] = []
    decoder = open_record(lambda ref: ref.select(results[ref.call]))
    *calls, sample = schema.children
    for call in calls:
        cut = plan[call.meta]
        stored = decoder.read(call.children[0])
        results.append(chain.run(cut.live, Arguments(*stored) if cut.joint else Arguments((stored,), {})))
    return decoder.read(sample)


def replay_record(record: Record, plan: Plan, chain: Chain | None = None) -> Any:
    return replay(record.schema, partial(Decoder.of_record, record), plan, chain or Chain())
