"""The pack's `__main__`. It unpacks into a temporary folder, since compiled modules cannot load from an archive."""

import argparse
import importlib.util
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--source", type=Path, help="a clone to check, in place of the packed source")
    flags, others = parser.parse_known_args()
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that the folder is removed
    with zipfile.ZipFile(Path(__file__).parent) as pack, tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        _require_fit(json.loads(pack.read("target.json")))
        if flags.source and not (flags.source / "benchmarks/gpu_check").is_dir():
            sys.exit(f"--source {flags.source} is no clone of the harness. Name one, or drop the flag.")
        pack.extractall(folder)
        paths = [flags.source or Path(folder, "source"), Path(folder, "packages"), os.environ.get("PYTHONPATH")]
        variables = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))), "PYTHONSAFEPATH": "1"}
        with subprocess.Popen(
            [sys.executable, "-m", "benchmarks.gpu_check", *others], env=os.environ | variables
        ) as check:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the check too
            signal.signal(signal.SIGTERM, lambda number, frame: check.terminate())
            return check.wait()


def _require_fit(target: "dict[str, str]") -> None:
    python = "{}.{}".format(*platform.python_version_tuple())
    processor = platform.machine()
    if not (3, 11) <= sys.version_info < (3, 14):
        sys.exit(f"The check needs Python 3.11 to 3.13, and {sys.executable} is {python}. Run it with another.")
    if target != {"python": python, "processor": processor}:
        sys.exit(
            f"This pack is for Python {target['python']} on {target['processor']}, not {python} on {processor}. "
            f"Pack again: make gpu-pack GPU_PACK='--python {python} --processor {processor}'"
        )
    for name in ("numpy", "torch", "triton"):
        if importlib.util.find_spec(name) is None:
            sys.exit(f"{sys.executable} has no {name}, which the pack does not carry. Use a Python that has it.")


if __name__ == "__main__":
    sys.exit(main())
