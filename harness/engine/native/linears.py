"""Linear layers that compute in float32 from a checkpoint's 16-bit weights, which halves the memory that is read."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from harness.cpu_kernels.linear import Linear, as_weights, empty, project
from harness.cpu_kernels.openmp import threads
from harness.cpu_kernels.vectors import READS_FLOAT16
from harness.errors import InputError
from harness.models.checkpoint import Checkpoint
from harness.models.sources import find_file

_NARROW = {"BF16": torch.bfloat16, "F16": torch.float16 if READS_FLOAT16 else torch.float32}


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """Gives the 16-bit type that all the weights have, or else float32. It goes by the files: a config may be wrong."""
    settings = checkpoint.settings
    if settings.random_weights:
        claimed = checkpoint.whole_config.dtype
        return next((dtype for dtype in _NARROW.values() if dtype == claimed), torch.float32)
    files = [find_file(settings.name, "model.safetensors", settings.revision)]
    index = None if files[0] else find_file(settings.name, "model.safetensors.index.json", settings.revision)
    if index:
        shards = set(json.loads(Path(index).read_bytes())["weight_map"].values())
        files = [find_file(settings.name, shard, settings.revision) for shard in sorted(shards)]
    kinds = set[str]()
    for file in files:
        if file is None:
            return torch.float32
        with safe_open(file, "pt") as opened:
            names = (name for name in opened.keys() if name.endswith((".weight", ".bias")))  # noqa: SIM118
            kinds.update(opened.get_slice(name).get_dtype() for name in names)
    kinds -= {"BOOL", "U8"}  # older checkpoints store their causal mask as a bias
    return _NARROW.get(kinds.pop(), torch.float32) if len(kinds) == 1 else torch.float32


class NativeLinear(nn.Linear):
    @property
    def arrays(self) -> Linear:
        return as_weights(self.weight), np.empty(0, np.float32) if self.bias is None else as_weights(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        rows = input.detach().reshape(-1, self.in_features).float().contiguous().numpy()
        out = empty(len(rows), self.out_features)
        project(self.arrays, rows, out, threads())
        return torch.from_numpy(out).view(*input.shape[:-1], self.out_features)


class _WideningEmbedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).float()


def use_native_linears(model: PreTrainedModel) -> None:
    """Replaces the model's linear layers. It then computes in float32, whatever dtype it was loaded in."""
    replacements: dict[type, type] = {nn.Linear: NativeLinear, nn.Embedding: _WideningEmbedding}
    for module in model.modules():
        is_replaced = type(module) in replacements
        module.__class__ = replacements.get(type(module), type(module))
        for name, parameter in module.named_parameters(recurse=False):
            if not (is_replaced and name == "weight"):
                parameter.data = parameter.data.float()
    for dtype in {module.weight.dtype for module in model.modules() if isinstance(module, NativeLinear)}:
        _require_right_products(dtype)


def _require_right_products(dtype: torch.dtype) -> None:
    """Holds the kernel to torch's product.

    The other checks at load have these layers on both sides, and would miss a fault.
    """
    random = torch.Generator().manual_seed(0)
    weights = torch.randn(37, 45, dtype=torch.float32, generator=random).to(dtype)
    inputs = torch.randn(11, 45, dtype=torch.float32, generator=random)
    for tokens in (inputs, inputs[:2]):
        out = empty(len(tokens), len(weights))
        project((as_weights(weights), empty(0)), tokens.numpy(), out, threads())
        if not np.allclose(out, tokens.double() @ weights.double().T, atol=1e-4):
            raise InputError("The native kernels give wrong products on this machine. Add model.kernels=torch.")
