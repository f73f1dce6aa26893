"""Serves SmolLM2 on loopback with llama.cpp's llama-server, until Ctrl-C. Other flags go to llama-server."""

import argparse
import os
import shutil
from pathlib import Path

import platformdirs

from scripts.gguf_file import write_gguf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVED_AS = "smollm2"
SLOTS = 4
SLOT_CONTEXT = 1024


def model_file() -> Path:
    """Converts the model the first time."""
    file = platformdirs.user_cache_path("harness", ensure_exists=True) / f"{SERVED_AS}-f16.gguf"
    if not file.is_file():
        write_gguf(MODEL, file.with_suffix(f".{os.getpid()}")).replace(file)
    return file


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.llama_server", description=__doc__, allow_abbrev=False)
    parser.add_argument("--port", type=int, default=8080)
    flags, others = parser.parse_known_args()
    program = shutil.which("llama-server")
    if program is None:
        parser.error("llama-server is not on the PATH. conda-forge's package llama.cpp has it.")
    command = [program, "--model", str(model_file()), "--alias", SERVED_AS, "--offline", "--jinja"]
    command += ["--host", "127.0.0.1", "--port", str(flags.port)]
    command += ["--parallel", str(SLOTS), "--ctx-size", str(SLOTS * SLOT_CONTEXT)]
    url = f"http://127.0.0.1:{flags.port}/v1"
    print(f"harness model=server model.server=llama.cpp model.url={url} model.name={SERVED_AS}", flush=True)
    os.execv(program, [*command, *others])


if __name__ == "__main__":
    main()
