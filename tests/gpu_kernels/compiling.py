"""Compiles the programs for GPUs that are not there, with the very arguments that the engine gives them.

It runs as a process of its own, since Triton's interpreter cannot be switched off once it is imported. It prints JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from harness.cache.layers import LayerSpec, Rotary, StateFormat
from harness.cache.paged.attention import EagerAttention
from harness.engine.gpu_kernels import attention, check


def layer(dtype, dim, group, **options):
    rotary = Rotary.build(1e-4 ** (torch.arange(0, dim, 2) / dim), dim)
    return LayerSpec(StateFormat(2, dim, dim, dtype, torch.device("cpu")), 0.1, rotary=rotary, group=group, **options)


LAYERS = {
    "llama": layer(torch.bfloat16, 128, 4),
    "vicuna": layer(torch.float16, 128, 1),
    "gemma": layer(torch.bfloat16, 256, 2, softcap=50.0, window=4096),
    "phi3": layer(torch.bfloat16, 96, 1, window=2047),
    "gpt_oss": layer(torch.bfloat16, 64, 8, window=128, learned_sinks=torch.zeros(2, 8)),
    "llama4": layer(torch.bfloat16, 128, 5, window=8192, is_chunked=True),
    "float32": layer(torch.float32, 128, 4),
}


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack, local = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL"))
    return {"registers": registers, "spilled_bytes": stack + local, "shared_bytes": kernel.metadata.shared}


def compiled(name, capability):
    """Describes each variant of each program that the check at load launches for such a layer."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: capability, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    variants = {}

    def compile_only(program, grid, arguments):
        named = {name: arguments[name] for name in program.arg_names}
        kernel = program.warmup(grid=grid, **named, **attention.LAUNCH_OPTIONS)
        if kernel.hash not in variants:
            variants[kernel.hash] = {"layer": name, "sm": capability, "program": kernel.name, "bits": arguments["BITS"]}
            variants[kernel.hash] |= resources(kernel)

    attention.launch = compile_only
    list(check.errors(attention.TritonAttention(EagerAttention()), [LAYERS[name]]))
    return list(variants.values())


if __name__ == "__main__":
    with torch.inference_mode():
        cases = (word.split(":") for word in sys.argv[1:])
        print(json.dumps([variant for name, sm in cases for variant in compiled(name, int(sm))]))
