"""Other ways to read the same records: with the deferred calls taken out of a schema, or with new ones."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from ..errors import CacheError, Damaged
from ..records.layout import Pick, RecordBatch, ResultRef, Schema, Store
from .schema_table import MOST_NODES
from .stored_schemas import MOST_DEPTH, is_numbered


class SchemaView:
    """A store's records, read by other schemas."""

    def __init__(self, store: Store, schemas: Sequence[Schema]) -> None:
        self._store: Store = store._store if isinstance(store, SchemaView) else store
        self.schemas, self.nbytes = schemas, store.nbytes

    @property
    def buffer(self) -> np.ndarray | None:
        return self._store.buffer

    def schema_ids(self, indices: np.ndarray) -> np.ndarray:
        return self._store.schema_ids(indices)

    def rows(self, indices: np.ndarray) -> RecordBatch:
        return replace(self._store.rows(indices), schema=self.schemas[self.schema_ids(indices[:1])[0]])


def redeferred(joint: Collection[int], sites: Sequence[int], schema: Schema) -> Schema:
    """Return the schema as if its live steps did nothing, then with a call to each of `sites` in turn.

    The new calls get the first element of a tuple or list, and any other sample whole. `joint` are the
    sites whose stored input is a call's arguments.
    """
    schema = schema._replace(children=(_without_calls(schema, joint),))
    for site in sites:
        schema = with_call(site, schema)
    return schema


def with_call(site: int, schema: Schema) -> Schema:
    *calls, sample = schema.children
    ref = Schema("hole", ResultRef(len(calls)))
    if sample.tag == "numbers":
        raise CacheError(
            "This cache's samples are lists of numbers, stored whole. Pass no transform for them."
        )
    if sample.tag == "sequence" and sample.children:
        first, sample = sample.children[0], sample._replace(children=(ref, *sample.children[1:]))
    else:
        first, sample = sample, ref
    return schema._replace(children=(*calls, Schema("call", site, (first,)), sample))


def without_last_call(schema: Schema) -> Schema:
    """Undo `with_call`."""
    *calls, sample = schema.children
    if not calls:
        raise Damaged("a schema lacks the call that its manifest promises")
    first = calls.pop().children[0]
    sample = sample._replace(children=(first, *sample.children[1:])) if sample.tag == "sequence" else first
    return schema._replace(children=(*calls, sample))


def _without_calls(schema: Schema, joint: Collection[int]) -> Schema:
    *calls, sample = schema.children
    objects = _objects(schema)
    nodes = count()

    def resolved(node: Schema, depth: int) -> Schema:
        if next(nodes) > MOST_NODES or depth > 2 * MOST_DEPTH:
            raise CacheError("The cache's samples are too large to be read without their source.")
        if node.tag == "again":  # The first of them may now be read later, or not at all.
            return resolved(objects[node.meta], depth + 1)
        if node.tag != "hole":
            return node._replace(children=tuple(resolved(child, depth + 1) for child in node.children))
        call = calls[node.meta.call]
        value = resolved(call.children[0], depth + 1)
        if call.meta in joint:  # As a transform answers: with its arguments, or with its keywords.
            args, kwargs = (_picked(value, Pick(position)) for position in (0, 1))
            value = args if len(args.children) > 1 else args.children[0] if args.children else kwargs
        for pick in node.meta.path:
            value = _picked(value, pick) if pick.arguments is None else value  # Like a live step.
        return value

    return resolved(sample, 0)


def _objects(node: Schema) -> list[Schema]:
    """Return the nodes that "again" counts, in the decoder's order."""
    children = node.children[1:] if node.tag == "typed" else node.children
    found = [thing for child in children for thing in _objects(child)]
    return [*found, node] if is_numbered(node.tag, node.meta) else found


def _picked(node: Schema, pick: Pick) -> Schema:
    if node.tag == "mapping" and (pick.length is None or type(pick.key) is str) and pick.key in node.meta[1]:
        return node.children[node.meta[1].index(pick.key)]
    size = len(node.children)
    if node.tag == "sequence" and pick.length in (None, size) and pick.key in range(-size, size):
        return node.children[int(pick.key)]
    raise CacheError(
        f"This cache cannot be read without its source: the dataset takes item {pick.key!r} from the result "
        "of a step that is not stored. Wrap the dataset with CachedDataset(dataset, path=...) instead."
    )
