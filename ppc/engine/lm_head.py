"""The map from final hidden states to next-token log-probabilities."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ppc.engine.attention import apply_softcap
from ppc.engine.backend import build_linear

VOCAB_ALIGNMENT = 64  # cuBLAS has fast kernels only for aligned rows


@dataclass(frozen=True, eq=False)
class LMHead:
    """Computes softcap(scale * (hidden_states @ weight.T + bias)) in float32."""

    weight: Tensor  # [vocab_size, hidden_size]
    projection: nn.Module  # multiplies by `weight`, which may be padded with more rows
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        logits = self.projection(hidden_states)[..., : len(self.weight)].float()
        logits = logits if self.bias is None else logits + self.bias
        return apply_softcap(logits if self.scale == 1 else logits * self.scale, self.softcap)

    def select_tokens(self, token_ids: Tensor, precision: torch.dtype) -> "LMHead":
        """Return a head for `token_ids` alone, whose logits are exact up to a constant."""
        weight = self.weight[token_ids].float()
        # Centring keeps logits small enough for bfloat16. float16 takes too long to pack.
        is_centred = precision == torch.bfloat16 and not self.softcap
        weight, dtype = (
            (weight - weight.mean(0), precision) if is_centred else (weight, weight.dtype)
        )
        projection = build_linear(weight, None, dtype, weight.device)
        bias = None if self.bias is None else self.bias[token_ids]
        return replace(self, weight=weight, projection=projection, bias=bias)
