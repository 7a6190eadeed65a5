"""What making a batch of one form takes: which fields go through which steps."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from ..augment.draws import combine
from ..augment.rules import rule_for, works_in_place
from ..split.plan import Cut, Plan
from ..split.steps import Step
from ..store.layout import Form
from .lane import Route

_PICTURES = "pil", "tensor", "typed", "array"
#: The forms that an "again" node can refer to, beside lists.
_NUMBERED = *_PICTURES, "numbers", "mapping", "object"
_COPY = v1.RandomResizedCrop, v2.RandomResizedCrop
_COPY_PIL = v1.RandomCrop, v1.CenterCrop, v1.ToTensor, v2.ToTensor, v1.PILToTensor, v2.PILToTensor, v2.ToImage


class Layout(NamedTuple):
    #: By call number for deferred calls; by `leaf_key` for image tensors that are stored finished.
    routes: dict[int, Route]
    #: The sample's form. None if each sample must be replayed whole instead.
    sample: Form | None


class _Tangled(Exception):
    """The record's calls cannot be run apart from each other."""


def leaf_key(form: Form) -> int:
    return -1 - (form.children[0] if form.tag == "typed" else form).word


def layout_of(form: Form, plan: Plan) -> Layout:
    try:
        *calls, sample = _unshared(form, plan).children
        routes = _routes(calls, sample, plan)
    except _Tangled:
        return Layout({}, None)
    # Stored images also go through the kernels, for their threads and recycled buffers.
    routes.update({leaf_key(leaf): Route(leaf, (), ()) for leaf in _image_tensors(sample)})
    return Layout(routes, sample)


def _routes(calls: list[Form], sample: Form, plan: Plan) -> dict[int, Route]:
    routes: dict[int, Route] = {}
    landing = [node.meta.call for node in sample.walk() if node.tag == "hole"]
    taken = [call.children[0].meta.call for call in calls if call.children[0].tag == "hole"]
    for number, call in enumerate(calls):
        cut, source = plan[call.meta], call.children[0]
        if source.tag == "hole" and not source.meta.path:
            route = routes[source.meta.call]
            # A result that several fields take is made again for each, which only rules do alike every time.
            shared = (landing + taken).count(source.meta.call) > 1
            if shared and not (all(rule_for(s.function) for s in route.steps) and _leaves_input(cut.live)):
                raise _Tangled
            if route.spreads:
                raise _Tangled
        elif any(node.tag == "hole" for node in source.walk()):
            raise _Tangled
        else:
            route = Route(_arguments(source, cut) if cut.joint else source, (), (), cut.joint)
        streams = tuple(combine(number, place) for place in range(cut.at, len(cut.steps)))
        routes[number] = route._replace(steps=route.steps + cut.live, streams=route.streams + streams)
    return {number: route for number, route in routes.items() if number in landing}


def _arguments(source: Form, cut: Cut) -> Form:
    arguments, keywords = source.children
    if keywords.children or len(arguments.children) < 2 or all(cut.obstacles[cut.at :]):
        raise _Tangled
    return arguments


def _unshared(record: Form, plan: Plan) -> Form:
    """The record with each repeated picture in place of its "again", if no step could tell the difference."""
    if not any(node.tag == "again" for node in record.walk()):
        return record
    objects, repeated = list(_numbered(record)), set()

    def copied(form: Form) -> Form:
        if form.tag != "again":
            return form._replace(children=tuple(map(copied, form.children)))
        if objects[form.meta].tag not in _PICTURES:
            raise _Tangled
        repeated.add(objects[form.meta])
        return objects[form.meta]

    record = copied(record)
    for call in record.children[:-1]:
        source = call.children[0]
        if repeated & {*source.walk()} and not (
            source in repeated and _leaves_input(plan[call.meta].live, source.tag)
        ):
            raise _Tangled
    return record


def _numbered(form: Form) -> Iterator[Form]:
    """In the order in which the encoder counts them."""
    for child in form.children[form.tag == "typed" :]:
        yield from _numbered(child)
    if form.tag in _NUMBERED or (form.tag, form.meta) == ("sequence", list):
        yield form


def _leaves_input(steps: Sequence[Step], tag: str = "") -> bool:
    """Whether nothing can write to the input: a step copies it before any that might."""
    for step in (step.function for step in steps):
        if not rule_for(step) or works_in_place(step):
            return False
        if type(step) in (_COPY + _COPY_PIL if tag == "pil" else _COPY):
            break
    return True


def _image_tensors(form: Form) -> Iterator[Form]:
    tensor = form.children[0] if form.tag == "typed" else form
    if tensor.tag != "tensor":
        for child in form.children:
            yield from _image_tensors(child)
    elif tensor.meta[1] == 3 and tensor.meta[0] in (torch.uint8, torch.float32):
        yield form
