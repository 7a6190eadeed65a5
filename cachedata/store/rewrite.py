"""Other ways to read the same records: with the deferred calls taken out of a form, or with new ones."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from ..errors import CacheError, Damaged
from .form_table import MOST_NODES
from .layout import Form, Hole, Pick, Rows, Store
from .stored_forms import MOST_DEPTH, is_numbered


class Reformed:
    """A store's records, read by other forms."""

    def __init__(self, store: Store, forms: Sequence[Form]) -> None:
        self._store: Any = store._store if isinstance(store, Reformed) else store
        self.forms, self.nbytes = forms, store.nbytes

    @property
    def buffer(self) -> np.ndarray | None:
        return self._store.buffer

    def form_ids(self, indices: np.ndarray) -> np.ndarray:
        return self._store.form_ids(indices)

    def rows(self, indices: np.ndarray) -> Rows:
        return replace(self._store.rows(indices), form=self.forms[self.form_ids(indices[:1])[0]])


def redeferred(joint: Collection[int], sites: Sequence[int], form: Form) -> Form:
    """The sample as if its live steps did nothing, then with a call to each of `sites` in turn.

    The new calls get the first element of a tuple or list, and any other sample whole. `joint` are the
    sites whose stored input is a call's arguments.
    """
    form = form._replace(children=(_without_calls(form, joint),))
    for site in sites:
        form = with_call(site, form)
    return form


def with_call(site: int, form: Form) -> Form:
    *calls, sample = form.children
    hole = Form("hole", Hole(len(calls)))
    if sample.tag == "numbers":
        raise CacheError(
            "This cache's samples are lists of numbers, stored whole. Pass no transform for them."
        )
    if sample.tag == "sequence" and sample.children:
        first, sample = sample.children[0], sample._replace(children=(hole, *sample.children[1:]))
    else:
        first, sample = sample, hole
    return form._replace(children=(*calls, Form("call", site, (first,)), sample))


def without_last_call(form: Form) -> Form:
    """Undoes `with_call`."""
    *calls, sample = form.children
    if not calls:
        raise Damaged("a form lacks the call that its manifest promises")
    first = calls.pop().children[0]
    sample = sample._replace(children=(first, *sample.children[1:])) if sample.tag == "sequence" else first
    return form._replace(children=(*calls, sample))


def _without_calls(form: Form, joint: Collection[int]) -> Form:
    *calls, sample = form.children
    objects = _objects(form)
    nodes = count()

    def filled(node: Form, depth: int) -> Form:
        if next(nodes) > MOST_NODES or depth > 2 * MOST_DEPTH:
            raise CacheError("The cache's samples are too large to be read without their source.")
        if node.tag == "again":  # The first of them may now be read later, or not at all.
            return filled(objects[node.meta], depth + 1)
        if node.tag != "hole":
            return node._replace(children=tuple(filled(child, depth + 1) for child in node.children))
        call = calls[node.meta.call]
        value = filled(call.children[0], depth + 1)
        if call.meta in joint:  # As a transform answers: with its arguments, or with its keywords.
            args, kwargs = (_picked(value, Pick(place)) for place in (0, 1))
            value = args if len(args.children) > 1 else args.children[0] if args.children else kwargs
        for pick in node.meta.path:
            value = _picked(value, pick)
        return value

    return filled(sample, 0)


def _objects(node: Form) -> list[Form]:
    """What "again" counts, in the decoder's order."""
    found = [thing for child in node.children[node.tag == "typed" :] for thing in _objects(child)]
    return [*found, node] if is_numbered(node.tag, node.meta) else found


def _picked(node: Form, pick: Pick) -> Form:
    if node.tag == "mapping" and (pick.length is None or type(pick.key) is str) and pick.key in node.meta[1]:
        return node.children[node.meta[1].index(pick.key)]
    size = len(node.children)
    if node.tag == "sequence" and pick.length in (None, size) and pick.key in range(-size, size):
        return node.children[int(pick.key)]
    raise CacheError(
        f"This cache cannot be read without its source: the dataset takes item {pick.key!r} from the result "
        "of a step that is not stored. Wrap the dataset with CachedDataset(dataset, path=...) instead."
    )
