"""Finds the plans whose samples must each go through all of their live steps, as in the dataset."""

from argparse import Namespace
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace
from typing import Any

from ..introspect.bytecode import operands, sets_globals
from ..introspect.code_checks import running, stored
from ..introspect.libraries import is_library
from ..introspect.objects import reachable, users_functions
from ..records.layout import Record
from ..transforms.adapters import unwrapped
from .batchability import batchable_schema
from .plan import Plan

ANSWERS_REFUSALS = "it may answer a step that fails or gives None, and must see the draws that led to that"
_HOLDERS = dict, list, set, deque, Namespace, SimpleNamespace


def with_batchability(plan: Plan, records: Iterable[Record]) -> Plan:
    """Return the plan, with the reason for each step if its samples are not batched."""
    if why := _reason(plan):
        plan = Plan({site: replace(cut, whole_because=why) for site, cut in plan.items()})
    elif not all(batchable_schema(record.schema, plan) for record in records):
        why = "its calls share an object, or one takes a part of another's result"
    else:
        return plan
    reasons = {site: tuple(each or why for each in cut.fallback_reasons) for site, cut in plan.items()}
    return Plan({site: replace(cut, fallback_reasons=reasons[site]) for site, cut in plan.items()})


def _reason(plan: Plan) -> str | None:
    live = [
        (unwrapped(step.function), why is None, cut.is_guarded)
        for cut in plan.values()
        for step, why in zip(cut.live, cut.fallback_reasons[cut.at :], strict=True)
    ]
    own = [
        n for n, (step, is_batched, _) in enumerate(live) if not is_batched and any(users_functions([step]))
    ]
    if any(live[n][2] for n in own):
        return ANSWERS_REFUSALS
    for first, last in combinations(own, 2):
        # With a batched step between them, the first would run for the whole batch before the last.
        if any(is_batched for _, is_batched, _ in live[first:last]) and _share_state(
            live[first][0], live[last][0]
        ):
            return "two steps of its own may pass each other state"
    return None


def _share_state(one: Any, other: Any) -> bool:
    codes = running([one, other], ["__call__"])
    if any(sets_globals(code) or operands(code, "STORE_DEREF") & set(code.co_freevars) for code in codes):
        return True
    theirs = {id(obj): obj for obj in reachable(other)}
    common = [obj for obj in reachable(one) if id(obj) in theirs]
    classes = [obj for obj in common if issubclass(type(obj), type) and not is_library(obj.__module__)]
    members = [pair for cls in classes for base in cls.__mro__ for pair in vars(base).items()]
    if stored(codes) & {name for name, _ in members}:
        return True
    special = {id(value) for name, value in members if name.startswith("__")}
    return one is not other and any(
        id(obj) not in special and (issubclass(type(obj), _HOLDERS) or not is_library(type(obj).__module__))
        for obj in common
    )
