"""Tells whether records are made by torch's and torchvision's code alone, which needs no second look."""

from types import BuiltinFunctionType, FunctionType
from typing import Any

from ..introspect.objects import MOST_OBJECTS, reachable
from ..transforms.registry import is_trusted
from .plan import Plan
from .sites import Sites

_LIBRARIES = "builtins", "collections", "torch", "torchvision", "numpy", "PIL", "cachedata"


def runs_only_trusted_code(sites: Sites, plan: Plan) -> bool:
    """Return whether the cached stage is like an ImageFolder with its own loader and torchvision's steps."""
    if sites.traced_into or not all(
        is_trusted(step.function) for cut in plan.values() for step in cut.cached
    ):
        return False
    holders = [holder for holder, _ in sites.working().pairs] or [sites.dataset]
    known = [*holders, *(sites.transforms[site] for site in plan)]
    if len(known) > MOST_OBJECTS // 2:  # No search would get far.
        return False
    return all(
        _is_trusted(obj)
        for holder in holders
        for obj in reachable(holder, [other for other in known if other is not holder], forward=False)
    )


def _is_trusted(obj: Any) -> bool:
    is_code = issubclass(type(obj), type | FunctionType | BuiltinFunctionType)
    return str((obj if is_code else type(obj)).__module__).partition(".")[0] in _LIBRARIES
