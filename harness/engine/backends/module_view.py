"""Lends a model's attention module to a cache method."""

import copy

from torch import Tensor, nn


class _WidenedLinear(nn.Linear):
    """Shows a linear layer that computes in float32 from 16-bit weights as one of float32. It holds no copy of them."""

    def __init__(self, narrow: nn.Linear) -> None:
        nn.Module.__init__(self)
        self.narrow = narrow
        self.in_features = narrow.in_features
        self.out_features = narrow.out_features
        self.bias = narrow.bias

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.narrow.weight.float()

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.narrow(input)
        return output


def lent(module: nn.Module) -> nn.Module:
    """A copy that shares the module's weights. What a method sets on it does not change the model."""
    copied = copy.copy(module)
    vars(copied).update({name: copy.copy(held) for name, held in vars(module).items() if isinstance(held, dict | set)})
    for name, child in module.named_children():
        if getattr(child, "widens_weights", False):
            copied.add_module(name, _WidenedLinear(child))  # type: ignore[arg-type]
    return copied
