"""Steps for the GPU check's worker. They import no torch, so that it starts at once."""

import json
import os
import time


def passes(report, size):
    report("one", {"status": "passed", "pid": os.getpid()})


def raises(report, size):
    raise RuntimeError("an illegal memory access")


def dies(report, size):
    os._exit(7)


def hangs(report, size, out):
    """It notes what a kill would have left of its own first case."""
    report("one", {"status": "passed"})
    while not (saved := json.loads(out.read_text())["steps"]["hangs"])["cases"]:
        time.sleep(0.01)
    report("two", {"status": "left out", "saved": saved})
    time.sleep(600)
