"""The registered steering rules. Listing their names does not import torch."""

from pkgutil import resolve_name
from typing import Any

from ppc.validation import validate_choice

<<<<<<< HEAD
if TYPE_CHECKING:
    from ppc.steering.rule import SteeringRule

=======
FORMS = {  # by the value of the `form` option
    "embedding": "ppc.compression.prompt_tuning:PromptTuningCompressor",
    "deep": "ppc.compression.attention_matching:AttentionMatchingCompressor",
}
>>>>>>> dev
STEERING_RULES = {
    "fluent": "ppc.steering.fluent_rule:FluentRule",
    "paper": "ppc.steering.rule:PaperRule",
}


def get_rule_class(rule: object) -> Any:
    """Return the subclass of SteeringRule that is registered as `rule`."""
    return resolve_name(STEERING_RULES[validate_choice("rule", rule, STEERING_RULES)])
