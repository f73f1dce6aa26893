"""The programs compile for the GPUs that people have. `--whole` takes every kind of layer through all of it."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.gpu_kernels.compiling import LAYERS

GPUS = (80, 89, 90)
SHARED_BYTES_OF_SM_89 = 101_376  # the least of the three
PROGRAMS = {"store_token", "attend_split", "join_splits", "record_weights"}


def test_every_variant_compiles_at_load_and_spills_no_register(request, tmp_path):
    cases = [("llama", sm, True) for sm in GPUS] + [("gemma", 89, False), ("gpt_oss", 90, False), ("llama4", 80, False)]
    if request.config.getoption("whole"):
        cases = list(itertools.product(LAYERS, GPUS, [True]))
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.gpu_kernels.compiling", json.dumps(cases)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
    )
    variants = json.loads(printed)
    for name, sm, with_bits in cases:
        own = [variant for variant in variants if (variant["layer"], variant["sm"]) == (name, sm)]
        assert {variant["program"] for variant in own} == PROGRAMS
        assert {variant["bits"] for variant in own} == ({0, 8, 4, 2} if with_bits else {0})
    assert [variant for variant in variants if variant["spilled_bytes"]] == []
    assert [variant for variant in variants if not variant["at_load"]] == []
    assert max(variant["shared_bytes"] for variant in variants) <= SHARED_BYTES_OF_SM_89
    registers = [variant["registers"] for variant in variants if variant["program"] == "attend_split"]
    print(f"{len(variants)} variants. Attention takes {min(registers)} to {max(registers)} registers.")
