"""Looks up what is known about a step: its batched rule, whether it is trusted, and its library's adapter."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from . import self_check
from .adapters import PipelineStep, WrappedStep, adapters_for
from .rule import RULES, Action, NoRule, Rule, is_v2, never, nothing, register, registered, ruled_class
from .rules.containers import CONTAINERS, children
from .rules.settings import require_image
from .specs import InputSpec, JointSpec, KeywordSpec, Spec


@register(*CONTAINERS, targets=True)
def _container(step: Any, spec: InputSpec) -> Action:
    require_image(spec)
    actions = []
    for child in children(step):
        try:
            actions.append(_bind_member(child, spec))
            if not _required_rule(child).keeps_spec(child, spec) and not spec.is_target:
                raise NoRule("it converts or normalizes, which all samples of a batch must do alike")
        except NoRule as reason:
            raise NoRule(f"it holds {type(child).__name__}: {reason}") from None
    return CONTAINERS[ruled_class(step)](step, actions)


def is_customized(step: Any, holds: str | None = None) -> bool:
    """Whether calling this object runs more than its class's code: hooks, or a method set on the instance."""
    hooked = isinstance(step, torch.nn.Module) and (step._forward_hooks or step._forward_pre_hooks)
    return bool(hooked) or any(callable(value) for name, value in vars(step).items() if name != holds)


def _rule_of_class(step: Any) -> Rule | None:
    if type(step) in RULES:
        return RULES[type(step)]
    adapters_for(type(step))  # Importing an adapter registers its rules.
    return registered(ruled_class(step))


def _is_container(step: Any) -> bool:
    return ruled_class(step) in CONTAINERS


def _required_rule(step: Any) -> Rule:
    rule = _rule_of_class(step)
    if rule is None or is_customized(step, rule.holds):
        known = rule or isinstance(step, tuple(RULES))
        raise NoRule(
            "it is a subclass with code of its own, or has hooks" if known else "it has no batched rule"
        )
    return rule


def rule_for(step: Any) -> Rule | None:
    """Return the step's rule, which may still refuse its settings. None if it or a step inside has none."""
    rule = _rule_of_class(step)
    if rule is None or is_customized(step, rule.holds):
        return None
    return None if _is_container(step) and not all(map(rule_for, children(step))) else rule


def is_trusted(step: Any) -> bool:
    """Whether the step runs only torchvision's code, which keeps no state and draws only from torch.

    Such a step is exempt from the detectors of entropy, hidden draws and counters. A rule is not enough.
    """
    cls = type(step)
    if cls not in RULES or not cls.__module__.startswith(("torch.", "torchvision.")) or is_customized(step):
        return False
    return cls not in CONTAINERS or all(map(is_trusted, children(step)))


def is_library_transform(value: Any) -> bool:
    """Whether its class, or a base, is one of a known library's transforms."""
    prefixes = tuple(prefix for adapter in adapters_for(type(value)) for prefix in adapter.transform_modules)
    return any(str(base.__module__).startswith(prefixes) for base in type(value).__mro__)


def keyword_steps(transform: Any) -> Sequence[WrappedStep] | None:
    """Split a transform of a library whose steps pass keywords to each other."""
    return next(filter(None, (a.keyword_steps(transform) for a in adapters_for(type(transform)))), None)


def pipeline_steps(transform: Any) -> Sequence[PipelineStep] | None:
    """Split a library's own Compose, for calls with one argument."""
    splitters = filter(None, (adapter.pipeline_steps for adapter in adapters_for(type(transform))))
    return next(filter(None, (split(transform) for split in splitters)), None)


def equivalent(transform: Any) -> Any:
    """Return a callable made of torchvision's classes that does the same, or None."""
    return next(filter(None, (a.equivalent(transform) for a in adapters_for(type(transform)))), None)


def copies_pil(step: Any) -> bool:
    """Whether the step is known to leave a PIL image alone, and to return something that shares no memory."""
    if is_trusted(step):
        return RULES[type(step)].copies_pil
    try:  # Binding checks that the library's code is the one that the rule describes.
        bind(step, InputSpec("pil", torch.uint8, 3))
    except NoRule:
        return False
    return _required_rule(step).copies_pil


def draws_by_size(step: Any) -> bool:
    """Whether an image and its targets get the same parameters from it only if they are of one size."""
    rule = _rule_of_class(step)
    return rule is not None and rule.targets and rule.keeps_spec is not never


def works_in_place(step: Any) -> bool:
    """Whether a step that has a rule writes into its input."""
    if _is_container(step):
        return any(map(works_in_place, children(step)))
    return getattr(step, "inplace", False)


def bind(step: Any, spec: Spec | None) -> Action:
    """Return what `step` does to a batch of such inputs. Raise NoRule unless a rule covers that exactly.

    For several members, every one must be covered, and the action is the image's.
    """
    if isinstance(step, WrappedStep) and isinstance(spec, KeywordSpec):
        return next(iter(step.bind(spec).values()))
    _required_rule(step)
    if isinstance(spec, KeywordSpec):
        raise NoRule("it is called with keywords")
    if isinstance(spec, JointSpec):
        return bind_members(step, spec)[0]
    _check_boxes(step, 0)
    return _bind_member(step, spec)


def _bind_member(step: Any, spec: InputSpec | None) -> Action:
    rule = _required_rule(step)
    if spec is None or spec.channels == 0:
        raise NoRule("the kernels do not take its input")
    if spec.type in ("image", "video") and not is_v2(step) and not _is_container(step):
        raise NoRule(f"a v1 step is given a tv_tensors.{spec.type.title()}")
    if spec.type == "plain":
        return nothing
    action = nothing if spec.is_target and not rule.targets else rule.bind(step, spec)
    if self_check.IS_NEWER and ruled_class(step).__module__.startswith("torchvision."):
        self_check.require_agreement(step, spec, action)
    return action


def bind_members(step: Any, spec: JointSpec) -> list[Action]:
    """Return what `step` does to an image and to each of its targets, or raise NoRule."""
    if spec.members[0].type == "tensor" and not spec.image_leads:
        raise NoRule("its image is a plain tensor, and not the first")
    if not spec.alone and not _is_all_v2(step):
        raise NoRule("a step that is not v2's is given more than an image")
    if spec.frames and not all(map(_takes_frames, _nested(step))):
        raise NoRule("it has no batched rule for videos")
    _check_boxes(step, sum(member.type == "boxes" for member in spec.members))
    return [_bind_member(step, member) for member in spec.members]


def _nested(step: Any) -> Iterator[Any]:
    """Yield a step, and all those inside it."""
    yield step
    for child in children(step) if _is_container(step) else ():
        yield from _nested(child)


def _takes_frames(step: Any) -> bool:
    rule = RULES.get(ruled_class(step))
    return rule is not None and rule.frames


def _check_boxes(step: Any, count: int) -> None:
    if count != 1 and any(rule.needs_boxes for rule in filter(None, map(_rule_of_class, _nested(step)))):
        raise NoRule("it needs one set of boxes")


def _is_all_v2(step: Any) -> bool:
    return all(is_v2(each) or not _rule_of_class(each) for each in _nested(step))
