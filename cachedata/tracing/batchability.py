"""Decides whether a record's calls can run apart from each other, each for a whole batch."""

from collections.abc import Iterator, Sequence

from ..records.layout import Schema
from ..transforms.adapters import WrappedStep
from ..transforms.registry import copies_pil, is_trusted, works_in_place
from ..transforms.steps import Step
from .plan import Plan

_PICTURES = "pil", "tensor", "typed", "array"
#: The tags that an "again" node can refer to, beside lists.
_NUMBERED = *_PICTURES, "numbers", "mapping", "object"


def batchable_schema(record: Schema, plan: Plan) -> Schema | None:
    """Return the schema with each "again" replaced by its picture, or None if only `replay` will do."""
    if any(plan[call.meta].whole_because for call in record.children[:-1]):
        return None
    objects = list(_numbered(record))
    repeated = {objects[node.meta] for node in record.walk() if node.tag == "again"}
    if any(schema.tag not in _PICTURES for schema in repeated):
        return None
    record = _spelled_out(record, objects) if repeated else record
    calls, results = record.children[:-1], results_in(record)
    #: For each call, the live steps that lead to its result, and the stored value that they start from.
    chains: list[tuple[Step, ...]] = []
    origins: list[Schema] = []
    for call in calls:
        cut, source = plan[call.meta], call.children[0]
        before: tuple[Step, ...] = ()
        origin = source
        if source.tag == "hole" and not source.meta.path and not plan[calls[source.meta.call].meta].joint:
            before, origin = chains[source.meta.call], origins[source.meta.call]
            # A result that several take is made again for each, and only rules do that alike every time.
            if results.count(source.meta.call) > 1 and not (
                all(is_trusted(step.function) for step in before) and _leaves_input(cut.live)
            ):
                return None
        elif results_in(source):
            return None
        chains.append((*before, *cut.live))
        origins.append(origin)
        if cut.joint and (all(cut.fallback_reasons[cut.at :]) or not _spreads(source, cut.live)):
            return None
        if repeated.intersection(origin.walk()) and not (
            origin in repeated and _leaves_input(chains[-1], origin.tag)
        ):
            return None
    return record


def results_in(schema: Schema) -> list[int]:
    """Return the numbers of the calls whose results land in `schema`."""
    return [node.meta.call for node in schema.walk() if node.tag == "hole"]


def _spreads(arguments: Schema, steps: Sequence[Step]) -> bool:
    """Return whether the arguments are all positional, or all keywords for steps that are called so."""
    args, kwargs = arguments.children
    wrapped = all(isinstance(step.function, WrappedStep) for step in steps)
    return not kwargs.children or (wrapped and not args.children)


def _spelled_out(schema: Schema, objects: list[Schema]) -> Schema:
    if schema.tag == "again":
        return objects[schema.meta]
    return schema._replace(children=tuple(_spelled_out(child, objects) for child in schema.children))


def _numbered(schema: Schema) -> Iterator[Schema]:
    """Yield the nodes that an "again" can refer to, in the order in which the encoder counts them."""
    for child in schema.children[1:] if schema.tag == "typed" else schema.children:
        yield from _numbered(child)
    if schema.tag in _NUMBERED or (schema.tag, schema.meta) == ("sequence", list):
        yield schema


def _leaves_input(steps: Sequence[Step], tag: str = "") -> bool:
    """Return whether nothing can write to the input: a step copies it before any that might."""
    for step in (step.function for step in steps):
        if tag == "pil" and copies_pil(step):
            break
        if not is_trusted(step) or works_in_place(step):
            return False
    return True
