"""The object walker: every kind of reference is followed, and those that can be are replaced."""

import functools
import weakref
from types import MethodType

import pytest

from cachedata.introspect.objects import ABSENT, children, reachable


class Plain:
    def method(self):
        pass


class Both(Plain):
    __slots__ = ("empty", "slot")


class Listing(list):
    pass


def holding(holder, name, value):
    setattr(holder, name, value)
    return holder


REPLACEABLE = {
    "attribute": lambda x: holding(Both(), "attribute", x),
    "slot": lambda x: holding(Both(), "slot", x),
    "attribute of a list": lambda x: holding(Listing(), "attribute", x),
    "attribute of a function": lambda x: holding(lambda: None, "attribute", x),
    "attribute of a class": lambda x: type("ComputedRecords", (), {"attribute": x}),
    "closure": lambda x: lambda: x,
    "global": lambda x: eval("lambda: x", {"x": x, "__name__": "script"}),
    "list": lambda x: [x],
    "dict": lambda x: {"key": x},
}
READ_ONLY = {
    "tuple": lambda x: (x,),
    "default": lambda x: lambda y=x: None,
    "partial": lambda x: functools.partial(print, end=x),
    "method": lambda x: MethodType(Plain.method, x),
    "builtin method": lambda x: [x].pop,
    "weak reference": weakref.ref,
    "weak method": lambda x: weakref.WeakMethod(x.method),
    "weak proxy": weakref.proxy,
}


@pytest.mark.parametrize("way", [*REPLACEABLE, *READ_ONLY])
def test_every_kind_of_reference_is_followed(way):
    target = Plain()
    assert any(obj is target for obj in reachable({**REPLACEABLE, **READ_ONLY}[way](target)))


@pytest.mark.parametrize("way", REPLACEABLE)
def test_a_child_can_be_replaced(way):
    target = Plain()
    holder = REPLACEABLE[way](target)
    [child] = [child for child in children(holder) if child.value is target]
    get = child.getter()
    child.put(7)
    assert get() == 7
    assert not any(obj is target for obj in reachable(holder))


def test_what_is_read_only_or_gone():
    with pytest.raises(LookupError):
        children((1,))[0].put(2)
    holder = holding(Both(), "slot", 1)
    [child] = children(holder)
    del holder.slot
    assert child.getter()() is ABSENT
    dead = weakref.proxy(Plain())
    assert children(dead, "wrapped") == []
