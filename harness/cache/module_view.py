"""Lends a model, or one of its modules, to a cache method."""

import copy
from typing import Any

import torch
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


def shallow_copy(module: nn.Module) -> nn.Module:
    """It shares the module's children, but not the tables that list them."""
    copied = object.__new__(type(module))
    vars(copied).update(
        {name: held.copy() if isinstance(held, dict | set) else held for name, held in vars(module).items()}
    )
    return copied


def lent(module: nn.Module) -> nn.Module:
    """A copy that shares the module's weights. What a method sets on it does not change the model."""
    copied = shallow_copy(module)
    for name, child in module.named_children():
        copied.add_module(name, _WidenedLinear(child) if _widens(child) else lent(child))  # type: ignore[arg-type]
    return copied


def lent_model(model: nn.Module) -> nn.Module:
    """A copy of a whole model that runs on transformers' own attention, and whose `dtype` is the one it computes in."""
    copied = lent(model)
    if any(map(_widens, model.modules())):  # transformers goes by the first parameter
        copied.register_parameter("_computes_in", nn.Parameter(torch.empty(0, dtype=torch.float32), False))
    configs: dict[int, Any] = {}
    for module in copied.modules():
        if hasattr(vars(module).get("config"), "_attn_implementation"):
            module.config = config = copy.deepcopy(vars(module)["config"], configs)
            config._attn_implementation = "sdpa"
    return copied


def _widens(module: nn.Module) -> bool:
    return getattr(module, "widens_weights", False)
