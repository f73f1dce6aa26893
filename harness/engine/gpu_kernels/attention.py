"""Puts the Triton programs in the place of torch's decode attention. Prompts stay with torch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from harness.cache.constants import TOTAL_ATTENTION, UNBOUNDED
from harness.cache.layers import LayerSpec
from harness.cache.paged.attention import AttentionKernel, Visibility
from harness.cache.paged.batch import DecodePlan
from harness.cache.paged.pool import (
    KEY_SCALE_PAGES,
    KEY_SCALES,
    KEYS,
    PAGE,
    POSITIONS,
    VALUE_SCALES,
    VALUES,
    value_groups,
)
from harness.devices import Integers
from harness.engine.gpu_kernels import decode

# Triton reads TRITON_INTERPRET when a program is defined.
IS_INTERPRETED = not isinstance(decode.attend_split, triton.JITFunction)
WIDEST_HEAD = 256
_SMALLEST_TILE = 16  # of a product on tensor cores
_BLOCK_BYTES = 16_384  # of keys. Two blocks each of keys and values then fit the shared memory of every GPU
# Without a stated limit, ptxas spills a few registers to fit one more program.
LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 3, "maxnreg": 255}
_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@dataclass(frozen=True)
class Tiling:
    block: int  # the most slots that a program reads at once
    split: int  # the slots of one program
    joined: int  # the splits that are joined at once


GPU_TILING = Tiling(block=64, split=256, joined=32)
# The interpreter is too slow for long rows, so short ones must take every loop more than once.
SMALL_TILING = Tiling(block=32, split=64, joined=2)


class TritonAttention(AttentionKernel):
    name = "triton"

    def __init__(
        self, for_prompts: AttentionKernel, tiling: Tiling = SMALL_TILING if IS_INTERPRETED else GPU_TILING
    ) -> None:
        self._for_prompts = for_prompts
        self.tiling = tiling

    def fuses_prompts(self) -> bool:
        return self._for_prompts.fuses_prompts()

    def prefill(self, spec: LayerSpec, queries: Tensor, keys: Tensor, values: Tensor, visible: Visibility) -> Tensor:
        return self._for_prompts.prefill(spec, queries, keys, values, visible)

    def decode_widths(self, pages: Integers) -> Integers:
        """A program beyond its head's tokens ends at once, so steps can do with very few shapes."""
        widest = max(triton.next_power_of_2(int(pages.max())), self.tiling.split // PAGE)
        return np.full_like(pages, widest)

    def decode(self, plan: DecodePlan, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        pool = plan.pool
        spec = pool.layers.specs[layer]
        rows, heads, group, _ = queries.shape
        value_dim = spec.states.value_dim
        slot_splits = plan.addresses.widths[layer] * PAGE // self.tiling.split
        splits = slot_splits + triton.cdiv(plan.sinks, self.tiling.split)
        shift = plan.shifts.get(spec.rotary) if spec.rotary else None
        statistics = pool.statistics if plan.is_observed else ()

        def floats(*shape: int) -> Tensor:
            return queries.new_empty(rows, heads, group, *shape, dtype=torch.float32)

        queries = queries.contiguous()
        arguments = {
            **self._constants(spec, pool.bits),
            **_cache_arguments(plan, layer),
            "queries": queries,
            "shown_queries": queries,
            "moved_queries": torch.empty_like(queries) if shift else queries,
            "keys": keys.contiguous(),
            "values": values.contiguous(),
            **{name: shift and getattr(shift, name) for name in ("cos", "sin", "partner")},
            "split_outputs": floats(splits, value_dim),
            "split_maxima": floats(splits),
            "split_sums": floats(splits),
            "all_scores": floats(slot_splits * self.tiling.split) if statistics else None,
            "maxima": floats(),
            "sums": floats(),
            "outputs": queries.new_empty(rows, heads, group, value_dim),
            "heads": heads,
            "splits": splits,
            "slot_splits": slot_splits,
        }
        with torch.cuda.device_of(queries):  # Triton launches on the current GPU
            launch(decode.store_token, (rows * heads,), arguments)
            launch(decode.attend_split, (rows * heads, splits), arguments)
            launch(decode.join_splits, (rows * heads * group,), arguments)
            for name in statistics:
                recorded = {"statistic": pool.slots.metadata[name][layer], "adds": int(name == TOTAL_ATTENTION)}
                launch(decode.record_weights, (rows * heads, slot_splits), arguments | recorded)
        outputs: Tensor = arguments["outputs"]
        return outputs

    def _constants(self, spec: LayerSpec, bits: int | None) -> dict[str, Any]:
        """The arguments that are the same in every step."""
        states = spec.states
        key_tile, value_tile = _tile(states.key_dim), _tile(states.value_dim)
        # Codes are unpacked to float32, as torch's path does. The interpreter cannot multiply in bfloat16.
        product = torch.float32 if bits or IS_INTERPRETED else states.dtype
        # A quantised block has its scales in shared memory, beside the open group's exact numbers.
        slot_bytes = states.dtype.itemsize * max(key_tile, value_tile) * (2 if bits else 1)
        groups = value_groups(states.value_dim)
        return {
            "scale": float(spec.scale),
            "softcap": spec.softcap and float(spec.softcap),
            "window": spec.window if spec.window < UNBOUNDED else None,
            "learned_sinks": spec.learned_sinks,
            "IS_CHUNKED": spec.is_chunked,
            "BITS": bits or 0,
            "VALUE_GROUP": value_tile if groups == 1 else states.value_dim // groups,
            "GROUP": spec.group,
            "GROUP_TILE": _tile(spec.group),
            "KEY_DIM": states.key_dim,
            "KEY_TILE": key_tile,
            "VALUE_DIM": states.value_dim,
            "VALUE_TILE": value_tile,
            "BLOCK": min(self.tiling.block, _tile(_BLOCK_BYTES // slot_bytes)),
            "SPLIT": self.tiling.split,
            "JOINED": self.tiling.joined,
            "PRODUCT": _DTYPES[product],
            # TF32 has the digits of float16 and the range of bfloat16. Three of its products give those of float32.
            "PRECISION": "tf32x3" if states.dtype == torch.float32 else "tf32",
        }


def launch(program: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
    """Each program takes the arguments that it names."""
    program[grid](**{name: arguments[name] for name in program.arg_names}, **LAUNCH_OPTIONS)


def _cache_arguments(plan: DecodePlan, layer: int) -> dict[str, Any]:
    """Where a layer's tokens lie. What only a quantised cache has is None in any other."""
    pool = plan.pool
    addresses = plan.addresses
    quantised = {
        "open_pages": addresses.open_pages,
        "key_codes": pool.slots.states[KEYS],
        "value_codes": pool.slots.states[VALUES],
        "key_scales": pool.scales.states.get(KEY_SCALES),
        "value_scales": pool.slots.states.get(VALUE_SCALES),
        "key_scale_pages": pool.slots.metadata.get(KEY_SCALE_PAGES),
    }
    return {
        **{
            name: by_layer[layer] if pool.bits and by_layer is not None else None
            for name, by_layer in quantised.items()
        },
        "open_from": addresses.open_from,
        "table": addresses.table[layer],
        "table_width": addresses.table.shape[3],
        "lines": addresses.lines,
        "held": plan.held[layer],
        "write_slots": plan.write_slots[layer],
        "query_positions": plan.positions,
        "last_positions": plan.last_positions,
        "sinks": plan.sinks,
        "stored_keys": pool.exact.states[KEYS][layer],
        "stored_values": pool.exact.states[VALUES][layer],
        "positions": pool.slots.metadata[POSITIONS][layer],
    }


def _tile(size: int) -> int:
    return max(_SMALLEST_TILE, 1 << (size - 1).bit_length())
