"""Finds the rule for a step."""

from typing import Any

import torch

from .adapters import adapter_rule
from .rule import Action, NoRule, Rule, is_v2, never, nothing
from .rules import colours, conversions, crops, patches, policies, resizes, stencils, warps
from .rules.containers import CONTAINERS, children
from .rules.settings import require_image
from .specs import InputSpec, JointSpec


def _container(step: Any, kind: InputSpec) -> Action:
    require_image(kind)
    actions = []
    for child in children(step):
        try:
            actions.append(bind(child, kind))
            if not _required_rule(child).keeps_kind(child, kind) and not kind.is_target:
                raise NoRule("it converts or normalizes, which all samples of a batch must do alike")
        except NoRule as reason:
            raise NoRule(f"it holds {type(child).__name__}: {reason}") from None
    return CONTAINERS[type(step)](step, actions)


_MODULES = colours, conversions, crops, patches, policies, resizes, stencils, warps
_LISTED = [
    *(rule for module in _MODULES for rule in module.RULES),
    Rule(tuple(CONTAINERS), _container, targets=True),
]
RULES = {cls: rule for rule in _LISTED for cls in rule.classes}


def is_customized(step: Any) -> bool:
    """Whether calling this object runs more than its class's code: hooks, or a method set on the instance."""
    hooked = isinstance(step, torch.nn.Module) and (step._forward_hooks or step._forward_pre_hooks)
    return bool(hooked) or any(map(callable, vars(step).values()))


def _required_rule(step: Any) -> Rule:
    rule = RULES.get(type(step)) or adapter_rule(type(step))
    if rule is None or is_customized(step):
        known = rule or isinstance(step, tuple(RULES))
        raise NoRule("it is a subclass, or has hooks" if known else "it has no batched rule")
    return rule


def rule_for(step: Any) -> Rule | None:
    """None if the step, or one inside it, runs any code but torchvision's. An adapter may still batch it."""
    rule = RULES.get(type(step))
    if rule is None or is_customized(step):
        return None
    return None if type(step) in CONTAINERS and not all(map(rule_for, children(step))) else rule


def draws_by_size(step: Any) -> bool:
    """Whether the members of a bundle get the same parameters from it only if they are of one size."""
    rule = RULES.get(type(step))
    return rule is not None and rule.targets and rule.keeps_kind is not never


def works_in_place(step: Any) -> bool:
    """For a step that has a rule."""
    return (
        any(map(works_in_place, children(step)))
        if type(step) in CONTAINERS
        else getattr(step, "inplace", False)
    )


def bind(step: Any, kind: InputSpec | JointSpec | None) -> Any:
    """What `step` does to a batch of `kind`: an Action, or a list with one for each member of a bundle.

    Raises NoRule unless a rule covers that exactly.
    """
    rule = _required_rule(step)
    if isinstance(kind, JointSpec):
        if kind.members[0].type == "tensor" and not kind.image_leads:
            raise NoRule("its image is a plain tensor, and not the first")
        if not _is_all_v2(step):
            raise NoRule("a step that is not v2's is given more than an image")
        return [bind(step, member) for member in kind.members]
    if kind is None or kind.channels == 0:
        raise NoRule("the kernels do not take its input")
    if kind.type == "image" and not is_v2(step) and type(step) not in CONTAINERS:
        raise NoRule("a v1 step is given a tv_tensors.Image")
    return nothing if kind.type == "plain" or (kind.is_target and not rule.targets) else rule.bind(step, kind)


def _is_all_v2(step: Any) -> bool:
    inner = children(step) if type(step) in CONTAINERS else ()
    takes_one_image = not is_v2(step) and (type(step) in RULES or adapter_rule(type(step)))
    return not takes_one_image and all(map(_is_all_v2, inner))
