"""What making a batch of one form takes: which fields go through which steps."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..augment.draws import combine
from ..split.plan import Plan, is_tangled
from ..store.layout import Form
from .lane import Route


class Layout(NamedTuple):
    #: By call number for deferred calls; by `leaf_key` for image tensors that are stored finished.
    routes: dict[int, Route]
    #: Whether each sample must be replayed whole instead.
    whole: bool


def leaf_key(form: Form) -> int:
    return -1 - (form.children[0] if form.tag == "typed" else form).word


def layout_of(form: Form, plan: Plan) -> Layout:
    *calls, sample = form.children
    if is_tangled(form, plan) or any(node.tag == "again" for node in form.walk()):
        return Layout({}, whole=True)
    routes: dict[int, Route] = {}
    for number, call in enumerate(calls):
        cut, source = plan[call.meta], call.children[0]
        route = routes.pop(source.meta.call) if source.tag == "hole" else Route(source, (), ())
        streams = tuple(combine(number, place) for place in range(cut.at, len(cut.steps)))
        routes[number] = Route(route.source, route.steps + cut.live, route.streams + streams)
    # Stored images also go through the kernels, for their threads and recycled buffers.
    routes.update({leaf_key(leaf): Route(leaf, (), ()) for leaf in _image_tensors(sample)})
    return Layout(routes, whole=False)


def _image_tensors(form: Form) -> Iterator[Form]:
    tensor = form.children[0] if form.tag == "typed" else form
    if tensor.tag != "tensor":
        for child in form.children:
            yield from _image_tensors(child)
    elif tensor.meta[1] == 3 and tensor.meta[0] in (torch.uint8, torch.float32):
        yield form
