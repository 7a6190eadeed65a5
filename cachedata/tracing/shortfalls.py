"""Words the warnings for work that cannot be cached, though nothing in it is random."""

import os
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from ..introspect.libraries import is_library
from ..introspect.values import pieces
from ..records.decode import Decoder
from ..records.encode import Unstorable
from ..records.layout import Record
from ..transforms.adapters import adapters_for
from .plan import FOLLOWS, Plan

MAKE_STORABLE = (
    "Use tensors that need no gradient (run a frozen model under torch.no_grad()), arrays, PIL images, "
    "numbers, strings, bytes, or tuples, lists, dicts and dataclasses of those."
)
_SPLIT_IT = (
    "Leave it the steps before the first random one, and pass the others as CachedDataset's transform=."
)
_DATA = "pil", "tensor", "array", "bytes", "hole"


def cannot_store(error: Unstorable, sample: str) -> str:
    return f"{sample} cannot be stored, since {error.field or 'a part of it'} is {error.what}"


def shortfall(plan: Plan, records: Iterable[Record]) -> str | None:
    """Return a warning if the plan leaves work to each epoch that its user would expect to be cached."""
    for cut in plan.values():
        if cut.unstorable:
            return (
                f"A step runs in each epoch, since {cut.unstorable}, which cannot be stored. {MAKE_STORABLE}"
            )
        draws_first = cut.live and cut.reasons[cut.at] != FOLLOWS and not cut.live[0].mark
        if draws_first and _is_foreign_pipeline(cut.live[0].function):
            cause = "it holds a random step, and cannot be taken apart"
            return f"All of `{cut.live[0].name}` runs in each epoch: {cause}. {_SPLIT_IT}"
    for record in filter(holds_only_file_names, records):
        if not (step := plan[record.schema.children[0].meta].live[0]).mark:
            cause = f"`{step.name}` is given their names, and is random"
            return f"The files are read in each epoch: {cause}. Load them in a step of their own."
    return None


def _is_foreign_pipeline(step: Any) -> bool:
    """Return whether it is the Compose of another library, and starts with a constant step."""
    if not is_library(type(step).__module__) or any(not a.pipeline_steps for a in adapters_for(type(step))):
        return False
    held: Any = getattr(step, "transforms", None)
    return type(held) in (list, tuple) and bool(held) and not type(held[0]).__name__.startswith("Rand")


def holds_only_file_names(record: Record) -> bool:
    """Return whether its first deferred call is given the names of files, and no data."""
    calls = record.schema.children[:-1]
    if not calls or any(node.tag in _DATA for node in calls[0].walk()):
        return False
    return any(
        isinstance(each, str | PurePath) and os.path.isfile(each) for each in pieces(first_input(record))
    )


def first_input(record: Record) -> Any:
    return Decoder.of_record(record, lambda ref: None).read(record.schema.children[0].children[0])
