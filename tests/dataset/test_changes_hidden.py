"""Changes that neither an attribute's name in the code nor `==` gives away."""

import copy
import dataclasses
import datetime
import functools
import operator
import os
import sqlite3
import sys
from argparse import Namespace
from collections import OrderedDict, defaultdict
from contextlib import closing
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1

from cachedata import CacheWarning
from cachedata.builder.fingerprint.state_walk import take_snapshot
from cachedata.dataset.spot_check import SpotCheck
from tests.support.common import Custom, Listed, cache, loader


@pytest.fixture(autouse=True)
def without_recomputing(monkeypatch):
    """Recomputing would find many of these changes by luck."""
    monkeypatch.setattr(SpotCheck, "run", lambda *args, **kwargs: False)


def epoch(cached):
    return repr([sample for batch in loader(cached, 50, collate_fn=list) for sample in batch])


def plain(dataset):
    return repr([dataset[index] for index in range(len(dataset))])


class Through:
    def __get__(self, instance, owner):
        return instance.level


class Knob:
    __match_args__ = ("level",)
    described = Through()

    def __init__(self):
        self.level, self.unread = 1, 0

    def plus(self, number):
        return self.level + number

    bound = functools.partialmethod(plus, 1)

    @functools.singledispatchmethod
    def dispatched(self, value):
        return 0

    @dispatched.register
    def _(self, value: int):
        return self.level


class Printed(Knob):
    def __str__(self):
        return str(self.level)

    def __getstate__(self):
        return dict(vars(self))


class Added(Knob):
    def __radd__(self, other):
        return other + self.level


def by_keyword(knob):
    match knob:
        case Knob(level=found):
            return found


def by_position(knob):
    match knob:
        case Knob(found):
            return found


GETTER, CALLER, TEMPLATES = operator.attrgetter("level.real"), operator.methodcaller("plus", 2), ["{0.level}"]


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (Printed, lambda knob: f"{knob}"),
        (Added, lambda knob: 1 + knob),
        (Knob, lambda knob: GETTER(knob)),
        (Knob, lambda knob: CALLER(knob)),
        (Knob, lambda knob: operator.attrgetter("level.real")(knob)),
        (Knob, lambda knob: TEMPLATES[0].format(knob)),
        (Knob, lambda knob: "{k.level:3}".format_map({"k": knob})),
        (Knob, lambda knob: knob.bound()),
        (Knob, lambda knob: knob.dispatched(1)),
        (Knob, lambda knob: knob.described),
        (Knob, by_keyword),
        (Knob, by_position),
    ],
)
def test_an_attribute_that_is_read_out_of_sight(make, read):
    knob = make()
    cached = cache(dataset := Custom(lambda self, i: read(knob), range(2)))
    pipeline, knob.unread = cached._for_epoch(), 1
    assert cached._for_epoch() is pipeline
    knob.level = 5
    assert epoch(cached) == plain(dataset)


@dataclasses.dataclass
class Settings:
    size: int = 1
    rate: int = 1


@pytest.mark.parametrize("make", [Settings, Namespace, SimpleNamespace])
def test_settings_are_watched_whole_only_if_they_are_printed(make):
    settings = make(size=1, rate=make(size=1, rate=1))
    printing = Custom(lambda self, i: f"{settings}", range(2))
    cached, other = cache(printing), cache(Custom(lambda self, i: f"{settings.size}", range(2)))
    pipeline, settings.rate.rate = other._for_epoch(), 2
    assert epoch(cached) == plain(printing)
    assert other._for_epoch() is pipeline


class Lazy(Custom):
    labels = None

    def __init__(self, getitem):
        super().__init__(getitem, range(100))
        self.names = []

    def array(self):
        if self.labels is None:
            self.labels = np.arange(100)
        return self.labels

    def extended(self):
        if not self.names:
            self.names.extend(range(100))
        return self.names

    @functools.cached_property
    def table(self):
        return {n: n for n in range(100)}


@pytest.mark.parametrize("checked_between", [False, True])
@pytest.mark.parametrize("get", [Lazy.array, Lazy.extended, lambda self: self.table])
def test_an_edit_to_what_is_loaded_on_first_use(get, checked_between):
    cached = cache(dataset := Lazy(lambda self, i: int(get(self)[i])))
    pipeline, values = cached._for_epoch(), get(dataset)
    if checked_between:
        assert cached._for_epoch() is pipeline
    values[37] = -1
    assert epoch(cached) == plain(dataset)


def test_what_would_be_loaded_on_first_use_is_assigned_in_a_copy():
    cached = copy.deepcopy(cache(Lazy(lambda self, i: int(self.array()[i]))))
    cached._wrapped.labels = np.arange(100) % 99
    assert epoch(cached) == repr([*range(99), 0])


def test_what_each_read_writes_and_a_handle_cost_no_rebuild():
    def getitem(self, index):
        if self.labels is None:
            self.labels, self.handles = 2.5, [sqlite3.connect(":memory:")]
        self.last = [index]
        self.names.append(index)
        return self.labels

    cached = cache(dataset := Lazy(getitem))
    pipeline = cached._for_epoch()
    for index in (3, 55, 80):
        dataset[index]
        assert cached._for_epoch() is pipeline
    dataset.handles[0].close()


@pytest.mark.parametrize("read_first", [False, True])
@pytest.mark.parametrize(("default", "other"), [(2, 3), ("a", "b")])
def test_a_plain_value_that_is_set_on_first_use(default, other, read_first):
    def getitem(self, index):
        if self.labels is None:
            self.labels = default
        return index == 37 and self.labels

    cached = cache(dataset := Lazy(getitem))
    if read_first:
        assert epoch(cached) == plain(dataset) == epoch(cached)
    dataset.labels = other
    assert epoch(cached) == plain(dataset)


@pytest.mark.parametrize("name", ["tokenizer", "transform"])
def test_a_callable_that_is_made_on_first_use(name):
    def getitem(self, index):
        if getattr(self, name) is None:
            setattr(self, name, functools.partial(operator.add, 1))
        return index == 37 and getattr(self, name)(index)

    setattr(dataset := Lazy(getitem), name, None)
    cached = cache(dataset)
    setattr(dataset, name, functools.partial(operator.add, 2))
    assert epoch(cached) == plain(dataset)


@pytest.mark.parametrize("checked_between", [False, True])
def test_an_uncommitted_edit_through_a_connection_that_is_made_on_first_use(checked_between, tmp_path):
    def getitem(self, index):
        self.labels = self.labels or sqlite3.connect(tmp_path / "base")
        return index == 37 and self.labels.execute("select y from t").fetchone()[0]

    with closing(sqlite3.connect(tmp_path / "base")) as base:
        base.executescript("create table t(y); insert into t values (1)")
    cached = cache(dataset := Lazy(getitem))
    dataset[0]
    if checked_between:
        epoch(cached)
    dataset.labels.execute("update t set y = 2")
    assert epoch(cached) == plain(dataset)
    dataset.labels.close()


@pytest.mark.parametrize("read_first", [False, True])
def test_an_entry_of_a_memo(read_first):
    dataset = Lazy(lambda self, i: self.memo.setdefault(i, [i])[0])
    dataset.memo = {}
    cached = cache(dataset)
    if read_first:
        assert plain(dataset) == epoch(cached)
    dataset.memo.setdefault(37, [37])[0] = -1
    assert epoch(cached) == plain(dataset)


def test_one_pixel_among_thousands_of_images():
    images = [Image.new("L", (2, 2)) for _ in range(2100)]
    cached = cache(Custom(lambda self, i: images[-1].getpixel((1, 1)), range(1)))
    images[-1].putpixel((1, 1), 7)
    assert epoch(cached) == "[7]"


def test_an_image_that_is_decoded_later_and_then_edited(tmp_path):
    Image.new("L", (2, 2)).save(tmp_path / "image.png")
    images = [Image.open(tmp_path / "image.png") for _ in range(2)]
    state = take_snapshot([("images", images)])
    assert [image.getpixel((1, 1)) for image in images] == [0, 0] and not state.changes()
    images[1].putpixel((1, 1), 7)
    assert state.changes() == ["images"]


def test_settings_that_a_helper_prints_under_another_name():
    def describe(options):
        return repr(options)

    settings, rows = Settings(), [Settings()]
    cached = cache(dataset := Custom(lambda self, i: describe(settings) + describe(rows[0]), range(2)))
    for each in (settings, rows[0]):
        each.rate = 2
        assert epoch(cached) == plain(dataset)


def test_what_only_eval_reads():
    knob = Knob()
    stepped = cache(Listed(["x.level"], lambda text: eval(text, {"x": knob})))
    with pytest.warns(CacheWarning, match="calls eval"):
        cached = cache(Custom(lambda self, i: eval(self.items[i], {"x": knob}), ["x.level"]))
    knob.level = 5
    assert (epoch(cached), epoch(stepped)) == ("[5]", "[(5, 0)]")


LEVEL, KEY = 1, "cachedata_level"


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda: globals()["level".upper()], "calls globals"),
        (lambda: sys.modules[__name__].LEVEL, "looks up a module"),
        (lambda: os.environ.get(KEY.upper()), "variable by a computed name"),
        (lambda: os.getenv(f"{KEY}_{LEVEL}", "0"), "variable by a computed name"),
        (lambda: datetime.date.today().year, "reads the date"),
    ],
)
def test_a_read_that_nothing_could_watch_is_not_cached(read, cause):
    with pytest.warns(CacheWarning, match=cause):
        assert cache(Custom(lambda self, i: read(), range(2))).explain().route == "plain"
    assert cause in " ".join(str(cache(Listed([0], lambda _: read() or 0)).explain()).split())


def test_a_modules_attribute_by_a_computed_name():
    settings = ModuleType("settings")
    settings.level = 1
    cached = cache(dataset := Custom(lambda self, i: getattr(settings, "LEVEL".lower()), range(2)))
    settings.level = 2
    assert epoch(cached) == plain(dataset) and cached.explain().route == "split"


def test_what_a_later_run_changes_for_one_sample(tmp_path, monkeypatch):
    """No sample is computed again, which would find these by luck."""

    def run(text, variable, transform):
        @functools.cache
        def load(number):
            return (tmp_path / "text").read_text()

        def getitem(self, index):
            rare = index == 37 and (load(7), os.environ[KEY], isinstance(self.transform, v1.RandomErasing))
            return self.transform(torch.zeros(1, 2, 2)), rare

        (tmp_path / "text").write_text(text)
        monkeypatch.setenv(KEY, variable)
        list(map(load, range(9)))
        cached = cache(Custom(getitem, range(100), transform), path=tmp_path / "caches")
        assert cached[37][1] == (text, variable, type(transform) is v1.RandomErasing)
        return cached

    monkeypatch.setattr("cachedata.builder.reuse.RECHECK_SECONDS", 0)
    assert (
        run("a", "1", v1.RandomErasing()).explain().path == run("a", "1", v1.RandomErasing(1)).explain().path
    )
    run("b", "1", v1.RandomErasing())
    run("b", "2", v1.RandomErasing())
    cached = run("b", "2", v1.RandomVerticalFlip())
    assert cached.explain().route == "split"


def test_a_swapped_transform_whose_class_one_sample_tests():
    def getitem(self, index):
        return self.transform(torch.zeros(1, 2, 2)), index == 37 and isinstance(
            self.transform, v1.RandomErasing
        )

    cached = cache(dataset := Custom(getitem, range(100), v1.RandomErasing()))
    dataset.transform = v1.RandomVerticalFlip()
    assert epoch(cached) == plain(dataset)


@dataclasses.dataclass
class Row:
    key: int
    label: int = dataclasses.field(compare=False, default=0)


@pytest.mark.parametrize(
    ("held", "edit"),
    [
        ("{'a': 0, 'b': 0}", "x[0] = {'b': 0, 'a': 0}"),
        ("{'a': 0, 'b': 0}", "x[0]['a'] = x[0].pop('a')"),
        ("OrderedDict(a=0, b=0)", "x[0].move_to_end('a')"),
        ("defaultdict(int, a=0, b=0)", "x[0]['a'] = x[0].pop('a')"),
        ("list(range(300))", "x[0][299] = 299.0"),
        ("[{'a': 1} for _ in range(300)]", "x[0][7]['a'] = True"),
        ("[[1], [], [1]]", "x[0][1].append(x[0][0].pop())"),
        ("[(0.0,)]", "x[0][0] = (-0.0,)"),
        ("{1}", "x[0].clear(); x[0].add(1.0)"),
        ("[Row(n) for n in range(300)]", "x[0][7] = Row(7, 1)"),
    ],
)
def test_a_change_to_something_equal(held, edit):
    names = {"Row": Row, "OrderedDict": OrderedDict, "defaultdict": defaultdict}
    cached = cache(dataset := Custom(lambda self, i: repr(self.items[0]), [eval(held, names)]))
    exec(edit, {"x": dataset.items, **names})
    assert epoch(cached) == plain(dataset)


def test_a_true_copy_costs_no_rebuild():
    dataset = Custom(
        lambda self, i: self.items[i]["row"].label, [{"row": Row(n), "x": n / 2} for n in range(300)]
    )
    cached = cache(dataset)
    pipeline, dataset.items = cached._for_epoch(), copy.deepcopy(dataset.items)
    assert cached._for_epoch() is pipeline
    dataset.items[7]["row"].label = 1
    assert epoch(cached) == plain(dataset)


@pytest.mark.parametrize("through_cursor", [False, True])
def test_an_uncommitted_update_and_its_rollback(through_cursor):
    connection = sqlite3.connect(":memory:")
    connection.executescript("create table t(y); insert into t values (1)")
    source = connection.cursor() if through_cursor else connection
    cached = cache(Custom(lambda self, i: source.execute("select y from t").fetchone()[0], range(1)))
    connection.execute("update t set y = 2")
    assert epoch(cached) == "[2]"
    connection.rollback()
    assert epoch(cached) == "[1]"
    connection.close()
    assert epoch(cached) == "[1]"
