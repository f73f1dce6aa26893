"""Compiles the programs for GPUs that are not there, with the very arguments that the engine gives them.

It runs as a process of its own, since Triton's interpreter cannot be switched off once it is imported. It prints JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from harness.cache import H2O, Sink, Window
from harness.cache.layers import LayerGroup, LayerSpec, Rotary, StateFormat
from harness.cache.paged.attention import EagerAttention
from harness.cache.paged.forward_pass import ForwardPass
from harness.cache.paged.page_tables import PagedCache
from harness.cache.paged.pool import KVPool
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


def compiled(name, capability, with_bits):
    """Describes each variant of each program that such a layer launches, in the check at load and after it."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: capability, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    variants = {}
    facts = {"layer": name, "sm": capability, "at_load": True}

    def compile_only(program, grid, arguments):
        if with_bits or not arguments["BITS"]:
            named = {name: arguments[name] for name in program.arg_names}
            kernel = program.warmup(grid=grid, **named, **attention.LAUNCH_OPTIONS)
            if kernel.hash not in variants:
                variants[kernel.hash] = facts | {"program": kernel.name, "bits": arguments["BITS"]} | resources(kernel)

    attention.launch = compile_only
    kernel = attention.TritonAttention(EagerAttention())
    list(check.errors(kernel, [LAYERS[name]]))
    facts["at_load"] = False
    take_other_steps(kernel, LAYERS[name])
    return list(variants.values())


def take_other_steps(kernel, spec):
    """Other rows, heads, layers and sinks than the check has, with the counts on which Triton would specialise."""
    for heads, rows, strategy in (
        (1, 1, Sink(budget=8, sinks=1)),
        (16, 3, Window(budget=8)),
        (3, 16, H2O(budget=8, bits=4)),
    ):
        retention = strategy.retention()
        sinks = None if spec.learned_sinks is None else torch.zeros(heads, spec.group)
        spec = replace(spec, states=replace(spec.states, heads=heads), learned_sinks=sinks)
        pool = KVPool(LayerGroup((0, 1), (spec, spec)), retention.bits, retention.statistics)
        caches = [PagedCache([pool], retention) for _ in range(rows)]
        keys = torch.zeros(rows, heads, spec.states.key_dim, dtype=spec.states.dtype)
        for stop in range(1, 11):
            step = ForwardPass(dict.fromkeys(caches, stop), kernel)
            for number in range(2):
                step.attend(number, keys[:, :, None].repeat(1, 1, spec.group, 1), keys, keys)


if __name__ == "__main__":
    with torch.inference_mode():
        print(json.dumps([variant for case in json.loads(sys.argv[1]) for variant in compiled(*case)]))
