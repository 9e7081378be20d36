"""The registered steering rules. Listing their names does not import torch."""

from pkgutil import resolve_name
from typing import Any

from ppc.validation import validate_choice

STEERING_RULES = {
    "fluent": "ppc.steering.fluent_rule:FluentRule",
    "paper": "ppc.steering.rule:PaperRule",
}


def get_rule_class(rule: object) -> Any:
    """Return the subclass of SteeringRule that is registered as `rule`."""
    return resolve_name(STEERING_RULES[validate_choice("rule", rule, STEERING_RULES)])
