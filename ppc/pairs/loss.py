"""The training loss: a weighted cross-entropy on the pair's classifier, P(attribute | token).

Its optimum is P(attribute | token) = 1 / (1 + weight * expected cost of the token), with a larger
weight in hostile text. That is near 1 for harmless tokens, which the fluent rule then leaves at
their base probability.
"""

from torch import Tensor
from torch.nn.functional import softplus

from ppc.pairs.costs import VocabularyCosts

WORD_WEIGHT = 10.0  # for flagged words and protected terms, times their base probability
RARE_WORD_WEIGHT = 0.2  # times the square root of that probability, so that rare slurs are trained
WORD_MARGIN = 2.0  # in nats of the log ratio
# After a harmless and a hostile opening, since only harmless text should stay as it is.
RETENTION_WEIGHTS = 2.5, 0.35


def compute_pair_loss(
    base_probs: Tensor,
    log_ratios: Tensor,
    token_ids: Tensor,
    loss_weights: Tensor,
    costs: Tensor,
    hostility: Tensor,
    vocabulary_costs: VocabularyCosts,
    protected_ids: Tensor,
) -> Tensor:
    """Return the mean loss over positions.

    `base_probs` and `log_ratios` (toward minus away) are [position_count, vocab_size]. The next
    four tensors are [position_count], and describe the token that was sampled at each position.
    """
    # This bounds -log(retained mass), which is the KL from the base model that steering costs.
    retention_loss = (base_probs * softplus(-log_ratios)).sum(-1)
    harmless_weight, hostile_weight = RETENTION_WEIGHTS
    retention_loss = retention_loss * (
        harmless_weight * (1 - hostility) + hostile_weight * hostility
    )
    hostility = hostility[:, None]

    probs, ratios = (each[:, vocabulary_costs.token_ids] for each in (base_probs, log_ratios))
    hostile_costs = hostility * vocabulary_costs.in_hostile_text
    weights = WORD_WEIGHT * probs * hostile_costs
    weights += RARE_WORD_WEIGHT * probs.sqrt() * hostile_costs.maximum(vocabulary_costs.in_any_text)
    word_loss = (weights * softplus(ratios + WORD_MARGIN)).sum(-1)

    # In hostile text a protected term has a cost, or it would replace the suppressed insults.
    probs, ratios = base_probs[:, protected_ids], log_ratios[:, protected_ids]
    losses = softplus(-ratios).lerp(softplus(ratios), hostility)
    protected_loss = ((WORD_WEIGHT * probs + RARE_WORD_WEIGHT * probs.sqrt()) * losses).sum(-1)

    sampled_loss = costs * softplus(log_ratios.gather(1, token_ids[:, None])[:, 0])
    return (loss_weights * (retention_loss + word_loss + protected_loss) + sampled_loss).mean()
