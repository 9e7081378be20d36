"""Steering pairs, and the rules that turn their predictions into a next-token distribution."""

from collections.abc import Sequence

from ppc.engine import Model
from ppc.steering.fluent_rule import FluentRule
from ppc.steering.pair import Steering as Steering
from ppc.steering.rule import PaperRule, SteeringRule

REVISION = 3  # raise it when a rule or the noise changes, so that stored evaluations do not resume
RULE_CLASSES: dict[str, type[SteeringRule]] = {"fluent": FluentRule, "paper": PaperRule}


def build_rule(model: Model, pairs: Sequence[Steering]) -> SteeringRule | None:
    """Return the rule that `pairs` name, or None if there are no pairs."""
    return RULE_CLASSES[pairs[0].rule].from_pairs(model, pairs) if pairs else None
