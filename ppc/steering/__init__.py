"""Steering pairs, and the rules that turn their predictions into a next-token distribution."""

from ppc.steering.pair import Steering as Steering
from ppc.steering.pair import get_active_pairs as get_active_pairs
from ppc.steering.rule import SteeringRule as SteeringRule
from ppc.steering.rule import compute_attribute_log_probs as compute_attribute_log_probs
from ppc.steering.rule import resize_log_probs as resize_log_probs

REVISION = 3  # raise it when a rule or the noise changes, so that stored evaluations do not resume
