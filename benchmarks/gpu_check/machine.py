"""What the check runs on, and how fast its memory is."""

from collections.abc import Callable
from dataclasses import asdict

import torch

from benchmarks.gpu_check.plan import Size
from benchmarks.gpu_check.worker import Report
from harness.devices import Stopwatch, describe_hardware, free_bytes, release, unusable_gpus, usable_gpus
from harness.store.manifest import harness_sha256, installed_version, versions

_BUFFER_BYTES = {"cuda": 2 << 30, "cpu": 32 << 20}  # a GPU's is far beyond its L2 cache
_REPEATS = 10


def describe(report: Report, size: Size) -> None:
    if size.device == "cuda" and not usable_gpus():
        reason = unusable_gpus() or "this machine has no CUDA GPU. Add --small to try the command on the CPU."
        report("hardware", {"status": "failed", "note": reason})
        return
    device = torch.device(size.device)
    hardware = describe_hardware(size.device) | {"free_bytes": free_bytes(device)}
    report("hardware", {"status": "measured", "note": hardware["gpu"] or hardware["cpu"], **hardware})
    software = versions() | {"triton": installed_version("triton"), "cuda": torch.version.cuda}
    note = ", ".join(f"{name} {software[name]}" for name in ("python", "torch", "triton", "transformers"))
    report("software", {"status": "measured", "note": note, **software, "harness_sha256": harness_sha256()})
    report("sizes", {"status": "measured", **asdict(size)})
    rates = _bandwidths(device)
    release()
    best = max(rates.values())  # which makes for the stricter limit
    report("bandwidth", {"status": "measured", "note": f"{best / 1e9:,.0f} GB/s", "bytes_per_s": best, **rates})


def _bandwidths(device: torch.device) -> dict[str, float]:
    source = torch.rand(min(_BUFFER_BYTES[device.type], free_bytes(device) // 4) // 4, device=device)
    target = torch.empty_like(source)

    def seconds(work: Callable[[], object]) -> float:
        work()  # the device is still busy with this when the clock's first mark is queued
        stopwatch = Stopwatch(device)
        for _ in range(_REPEATS):
            work()
        stopwatch.stop()
        return stopwatch.seconds() / _REPEATS

    return {
        "copy_bytes_per_s": 2 * source.nbytes / min(seconds(lambda: target.copy_(source)) for _ in range(3)),
        "read_bytes_per_s": source.nbytes / min(seconds(source.sum) for _ in range(3)),
    }
