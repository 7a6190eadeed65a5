"""Decides where to cut one transform, from what its calls were seen to do."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..introspect.code_checks import running, unwatchable_read
from ..introspect.randomness import holds_stochastic, reads_worker_seed
from ..runtime.log import logger
from ..transforms.adapters import PipelineStep, unwrapped
from ..transforms.batched import as_batched
from ..transforms.registry import bind, is_trusted, rule_for
from ..transforms.rule import NoRule
from ..transforms.specs import InputSpec, JointSpec, Spec
from ..transforms.steps import Step
from .plan import FOLLOWS, Cut
from .tracer import Call

_OVERRULED: dict[str | None, str | None] = {"deterministic": None, "stochastic": "marked stochastic"}


class Evidence(NamedTuple):
    """A site's calls. The pairs are the same call on the same sample under two seeds."""

    calls: list[Call]
    pairs: list[tuple[Call, Call]]
    #: The indices of the steps whose results depend on a counter.
    counting: Collection[int] = ()


def decide(name: str, steps: Sequence[Step], seen: Evidence, *, needed: bool, wary: bool, late: bool) -> Cut:
    """Return the cut of one transform, and log the reason for each step.

    `needed`: the dataset uses the result, so no deterministic step may be put off.
    `wary`: something was random that no probe could pin down, so users' own steps are not trusted.
    `late`: the input is another transform's live result.
    """
    calls = seen.calls
    signs = [_sign_of_randomness(step, index, seen, wary) for index, step in enumerate(steps)]
    own = [_OVERRULED.get(step.mark, sign) for step, sign in zip(steps, signs, strict=True)]
    fallback_reasons = [_fallback_reason(step, index, calls) for index, step in enumerate(steps)]
    prefix = 0 if late else next((index for index, sign in enumerate(own) if sign), len(steps))
    storable = prefix
    while storable and not (needed and prefix == len(steps)) and _nbytes(calls, storable) is None:
        storable -= 1
    at = storable if needed else _before_widening(steps, calls, fallback_reasons, storable)

    restores = all(getattr(step.function, "only_restores", False) is True for step in steps[storable:prefix])

    def reason(index: int) -> str:
        if index < at:
            return "marked deterministic" if steps[index].mark else "deterministic"
        if index < storable:
            return "fused into the batch, to keep the cache small"
        if index < prefix and restores:
            return "a cache on disk holds plain values"
        return "its result cannot be stored" if index < prefix else own[index] or FOLLOWS

    for index, step in enumerate(steps):
        why = reason(index)
        if signs[index] and signs[index] != why:
            why += f"; {signs[index]}"
        if index >= at and fallback_reasons[index]:
            why += f"; not batched: {fallback_reasons[index]}"
        logger.debug("%s[%d] %s is %s: %s", name, index, step.name, "cached" if index < at else "live", why)

    problems = (call.values[prefix].unstorable for call in calls if not restores)
    lengths = {len(call.result) if type(call.result) in (tuple, list) else None for call in calls}
    keys = {tuple(call.result) if type(call.result) is dict else None for call in calls}
    return Cut(
        name,
        tuple(steps),
        at,
        tuple(map(reason, range(len(steps)))),
        tuple(fallback_reasons),
        joint=calls[0].joint,
        length=lengths.pop() if len(lengths) == 1 else None,
        keys=keys.pop() if len(keys) == 1 else None,
        is_guarded=any(call.is_guarded for call in calls),
        frozen=frozenset(index for index in range(at) if signs[index]),
        unstorable=next(
            (f"{each[0]} of `{steps[prefix - 1].name}` is {each[1]}" for each in problems if each), None
        ),
    )


def would_cache_work(steps: Sequence[Step], seen: Evidence, wary: bool) -> bool:
    """Return whether a deterministic step that is not next to free comes before the first random one."""
    for index, step in enumerate(steps):
        if _OVERRULED.get(step.mark, _sign_of_randomness(step, index, seen, wary)):
            break
        if not ((rule := rule_for(step.function)) and rule.free):
            return True
    return False


def _sign_of_randomness(step: Step, index: int, seen: Evidence, wary: bool) -> str | None:
    # By name too, since a RandomCrop that happens to fit its probes exactly draws nothing.
    lineage = [cls for cls in type(step.function).__mro__ if cls.__module__.startswith("torchvision.")]
    if any(cls.__name__.startswith("Random") for cls in lineage) or any(c.drew[index] for c in seen.calls):
        return "draws random numbers"
    if isinstance(step.function, PipelineStep) and step.function.is_random:
        return "draws random numbers"
    if any(call.used_entropy[index] for call in seen.calls):
        return "makes a generator of its own"
    for one, other in seen.pairs:
        before, after = (one.values[p].digest == other.values[p].digest for p in (index, index + 1))
        if before and one.torch_draws[index] != other.torch_draws[index]:
            return "draws random numbers"
        if before and not after:
            return "gives different results for one input"
    if any(index in call.mixing for call in seen.calls):
        return "depends on the other samples of its batch"
    if index in seen.counting:
        return "depends on a count of its calls, or on an epoch number"
    if is_trusted(step.function):
        return None
    if reads_worker_seed(codes := running([unwrapped(step.function)], ["__call__"])):
        return "reads the worker's seed"
    if read := unwatchable_read(codes):
        return read
    if holds_stochastic(unwrapped(step.function)):
        return "holds a step marked stochastic"
    return "the build saw randomness that may be this step's" if wary else None


def _fallback_reason(step: Step, index: int, calls: list[Call]) -> str | None:
    if as_batched(step.function):
        return None
    try:
        for call in calls:
            bind(step.function, call.values[index].spec)
    except NoRule as reason:
        return str(reason)
    return None


def _before_widening(
    steps: Sequence[Step], calls: list[Call], fallback_reasons: list[str | None], at: int
) -> int:
    """Move the cut back before a step such as ToTensor, if all that this makes live is next to free."""
    best = at
    for index in reversed(range(at)):
        rule, nbytes = rule_for(steps[index].function), _nbytes(calls, index)
        random = any(call.drew[index] for call in calls) or steps[index].name.startswith("Random")
        if rule is None or not rule.free or fallback_reasons[index] or random or nbytes is None:
            break
        before, after = (calls[0].values[p].spec for p in (index, index + 1))
        widens = _itemsize(after) > _itemsize(before) > 0
        if widens and nbytes <= (_nbytes(calls, best) or 0):
            best = index
    return best


def _itemsize(spec: Spec | None) -> int:
    return spec.dtype.itemsize if isinstance(spec, InputSpec | JointSpec) else 0


def _nbytes(calls: list[Call], index: int) -> int | None:
    sizes = [call.values[index].nbytes for call in calls]
    return None if None in sizes else sum(filter(None, sizes))
