"""Runs a model a batched step at a time. No other package calls a model's forward pass."""

import logging

# Lines that libraries print although nothing is wrong. transformers imports torchao wherever that is installed.
_NOISE = {
    "torchao": "Failed to load",  # optional GPU kernels, which 8-bit weights do not use
    "bitsandbytes.backends.cpu.ops": "Failed to load CPU gemm",  # a bfloat16 kernel, which is not used
    "torch.utils._pytree": "is an Enum subclass",
    "transformers.modeling_utils": "so we will NOT tie them",  # every Flan-T5 checkpoint
    "accelerate.big_modeling": "they were offloaded",
}


def _hush(logger: str, words: str) -> None:
    logging.getLogger(logger).addFilter(lambda record: words not in record.getMessage())


for _logger, _words in _NOISE.items():
    _hush(_logger, _words)
