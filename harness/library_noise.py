"""Lines that libraries print although nothing is wrong. A press or a plug-in may import them before the engine does."""

import logging

# transformers imports torchao wherever that is installed.
_NOISE = {
    "torchao": "Failed to load",  # optional GPU kernels, which 8-bit weights do not use
    "bitsandbytes.backends.cpu.ops": "Failed to load CPU gemm",  # a bfloat16 kernel, which is not used
    "torch.utils._pytree": "is an Enum subclass",
    "transformers.modeling_utils": "so we will NOT tie them",  # every Flan-T5 checkpoint
    "accelerate.big_modeling": "they were offloaded",
}


def hush_libraries() -> None:
    for logger, words in _NOISE.items():
        _hush(logger, words)


def _hush(logger: str, words: str) -> None:
    logging.getLogger(logger).addFilter(lambda record: words not in record.getMessage())
