"""In memory, a record holds any object that comes back equal. On disk it names the field that it cannot."""

import array
import collections
import dataclasses
import datetime
import decimal
import fractions
import pickle
import random
import re
import threading
import types
import uuid

import numpy as np
import pytest
import torch

from cachedata.introspect.values import digest
from cachedata.records.decode import Decoder
from cachedata.records.encode import Encoder, Unstorable


class Doubling(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, 2 * value)


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Tokens(list):
    pass


class Name(str):
    pass


class Slotted:
    __slots__ = ("__hidden", "unset")

    def __init__(self, hidden):
        self.__hidden = hidden


class Volume(torch.Tensor):
    pass


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Forgetful(Holder):
    def __reduce__(self):
        return Forgetful, ()


class Unequal(Holder):
    def __eq__(self, other):
        return self is other


class Owner(Holder):
    def __del__(self):
        pass


@dataclasses.dataclass
class Output(dict):
    loss: float


def having(value, **attributes):
    vars(value).update(attributes)
    return value


def output(n):
    value = Output(0.5)
    value["extra"] = n
    return value


SINGLETON = Holder(name="missing")
KEPT = {
    "dict subclass": lambda n: having(Doubling(a=n), unit="mm"),
    "attribute dict": lambda n: Attributes(a=n),
    "UserDict": lambda n: collections.UserDict(a=torch.tensor(n)),
    "NaN": lambda n: collections.UserDict(a=n, b=float("nan")),
    "defaultdict": lambda n: collections.defaultdict(list, a=[n]),
    "Counter": lambda n: collections.Counter("ab" * n),
    "mapping proxy": lambda n: types.MappingProxyType({"a": n}),
    "dataclass with items": output,
    "list subclass": lambda n: having(Tokens([n, 2]), language="en"),
    "str subclass": lambda n: Name(n),
    "deque": lambda n: collections.deque([n], 4),
    "set": lambda n: {n, "a", (1, 2)},
    "range": range,
    "slice": slice,
    "bytearray": bytearray,
    "array": lambda n: array.array("h", [n]),
    "datetime": lambda n: datetime.datetime(2001, 2, n, tzinfo=datetime.UTC),
    "timedelta": datetime.timedelta,
    "UUID": lambda n: uuid.UUID(int=n << 100),
    "Decimal": decimal.Decimal,
    "Fraction": lambda n: fractions.Fraction(n, 7),
    "pattern": lambda n: re.compile("a" * n),
    "slots": Slotted,
    "object": lambda n: Holder(inner=Holder(n=np.arange(n)), kind=int),
    "array of objects": lambda n: np.array([n, "a", None]),
    "tensor subclass": lambda n: having(torch.ones(2).as_subclass(Volume), spacing=[n, 1.5]),
    "uncoalesced": lambda n: torch.sparse_coo_tensor([[0, 0]], [1, n], (10**12,), check_invariants=True),
    "csr": lambda n: (n * torch.eye(2)).to_sparse_csr(),
    "key": lambda n: {datetime.date(2001, 2, n): 1},
}


def decoded(value, in_memory=True):
    encoder = Encoder(in_memory=in_memory)
    record = pickle.loads(pickle.dumps(encoder.finish([encoder.add(value)])))  # As from a build's worker.
    return Decoder.of_record(record).read(record.schema.children[0])


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("kind", KEPT)
def test_an_object_comes_back_in_memory_alone(kind):
    value = KEPT[kind](3)
    copy = decoded(value)
    assert type(copy) is type(value)
    assert digest(copy) == digest(value) != digest(KEPT[kind](4))
    assert digest(getattr(copy, "__dict__", None)) == digest(getattr(value, "__dict__", None))
    if " at 0x" not in repr(value) and kind != "set":
        assert repr(copy) == repr(value)
    with pytest.raises(Unstorable) as refusal:
        decoded({"field": [0, value]}, in_memory=False)
    assert refusal.value.field == "['field'][1]"


def test_what_is_one_object_stays_one():
    shared = [1]
    first, second, mapping = decoded((Holder(items=shared), Holder(items=shared), Attributes(a=1)))
    assert first.items is second.items is not shared
    mapping.b = 2
    assert mapping == {"a": 1, "b": 2}


def cycle():
    value = Holder()
    value.itself = value
    return value


@pytest.mark.parametrize(
    "value",
    [
        *(Forgetful(n=1), Unequal(n=1), Owner(n=1), cycle(), object(), Holder(), SINGLETON, lambda: 0),
        *(threading.Lock(), random.Random(0), np.random.default_rng(0), torch.Generator(), torch.nn.ReLU()),
        *(torch.nn.Parameter(torch.ones(1)), torch.utils.data.TensorDataset(), collections, (n for n in "a")),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_a_copy_cannot_replace_is_refused(value):
    with pytest.raises(Unstorable) as refusal:
        decoded({"field": Holder(part=value)})
    assert refusal.value.field.startswith("['field'].part")
