"""Packs the GPU check into one file, for a machine that has torch, Triton and numpy, and no network."""

import argparse
import json
import platform
import subprocess
import sys
import tempfile
import zipapp
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from shutil import copyfile

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

_ROOT = Path(__file__).parents[1]
_MOST_BYTES = 50_000_000
_PYTHONS = ("3.11", "3.12", "3.13")
_PROCESSORS = ("x86_64", "aarch64")
# What the check imports. A machine's own transformers may be too old, so that travels too.
_IMPORTED = ("accelerate", "platformdirs", "psutil", "pydantic", "transformers")
# Too large to carry, or built against one another.
ON_THE_MACHINE = ("numpy", "torch", "triton")
_SOURCES = ("harness/**/*.py", "benchmarks/**/*.py")
# pip matches a tag exactly. torch itself needs glibc 2.28.
_TAGS = ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29)))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m scripts.gpu_pack", description=__doc__)
    here = "{}.{}".format(*platform.python_version_tuple())
    parser.add_argument("--python", choices=_PYTHONS, default=here, help="the machine's (default: %(default)s)")
    parser.add_argument("--processor", choices=_PROCESSORS, default=_PROCESSORS[0], help="(default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check.pyz"), help="(default: %(default)s)")
    flags = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _install(packed_versions(flags.python, flags.processor), folder / "packages", flags.python, flags.processor)
        copy_source(folder / "source")
        archive(folder, flags.python, flags.processor, flags.out)
    megabytes = flags.out.stat().st_size / 1e6
    print(f"{flags.out} has {megabytes:.1f} MB. With Python {flags.python} on {flags.processor} Linux, run:")
    print(f"  python {flags.out.name}")


def packed_versions(python: str, processor: str) -> dict[str, str]:
    target = {"python_version": python, "python_full_version": f"{python}.0", "platform_machine": processor}
    return with_dependencies(_IMPORTED, ON_THE_MACHINE, target | {"sys_platform": "linux", "platform_system": "Linux"})


def with_dependencies(names: Iterable[str], leaving: Iterable[str], target: dict[str, str]) -> dict[str, str]:
    """The versions that are installed here. pip could not stop at torch, and reads markers for its own Python."""
    versions: dict[str, str] = {}
    waiting = list(names)
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name not in versions and name not in leaving:
            versions[name] = metadata.version(name)
            for needed in map(Requirement, metadata.requires(name) or ()):
                if needed.marker is None or needed.marker.evaluate(target | {"extra": ""}):
                    waiting.append(needed.name)
    return versions


def copy_source(folder: Path) -> None:
    for pattern in _SOURCES:
        for file in _ROOT.glob(pattern):
            copied = folder / file.relative_to(_ROOT)
            copied.parent.mkdir(parents=True, exist_ok=True)
            copyfile(file, copied)


def archive(folder: Path, python: str, processor: str, out: Path) -> None:
    copyfile(Path(__file__).with_name("gpu_unpack.py"), folder / "__main__.py")
    (folder / "target.json").write_text(json.dumps({"python": python, "processor": processor}))
    out.parent.mkdir(parents=True, exist_ok=True)
    zipapp.create_archive(folder, out, compressed=True)
    size = out.stat().st_size
    if size >= _MOST_BYTES:
        out.unlink()
        sys.exit(
            f"The pack would have {size / 1e6:.1f} MB, and must stay under {_MOST_BYTES / 1e6:g}. "
            "Take a package off the check's imports, and out of _IMPORTED in scripts/gpu_pack.py."
        )


def _install(versions: dict[str, str], folder: Path, python: str, processor: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"]
    command += [f"--target={folder}", f"--python-version={python}", *(f"--platform={tag}_{processor}" for tag in _TAGS)]
    if subprocess.run(
        [*command, *(f"{name}=={version}" for name, version in versions.items())], check=False
    ).returncode:
        sys.exit(
            "pip could not fetch the packages, for the reason above. Run `make gpu-pack` where there is a network."
        )


if __name__ == "__main__":
    main()
