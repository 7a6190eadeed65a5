"""Finds the rule for a step."""

from typing import Any

import torch

from . import conversions, crops, resizes
from .kinds import Kind
from .rule import Action, NoRule, Rule, is_v2

RULES = {
    cls: rule for module in (conversions, crops, resizes) for rule in module.RULES for cls in rule.classes
}


def is_customized(step: Any) -> bool:
    """Whether calling this object runs more than its class's code: hooks, or a method set on the instance."""
    hooked = isinstance(step, torch.nn.Module) and (step._forward_hooks or step._forward_pre_hooks)
    return bool(hooked) or any(map(callable, vars(step).values()))


def rule_for(step: Any) -> Rule | None:
    rule = RULES.get(type(step))
    return None if rule is None or is_customized(step) else rule


def bind(step: Any, kind: Kind | None) -> Action:
    """What `step` does to a batch of `kind`. Raises NoRule unless a rule covers that exactly."""
    rule = rule_for(step)
    if rule is None:
        known = isinstance(step, tuple(RULES))
        raise NoRule("it is a subclass, or has hooks" if known else "it has no batched rule")
    if kind is None or kind.channels == 0:
        raise NoRule("the kernels do not take its input")
    if kind.type == "image" and not is_v2(step):
        raise NoRule("a v1 step is given a tv_tensors.Image")
    return rule.bind(step, kind)
