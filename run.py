"""The command line from a checkout; `harness` is the same program once installed."""

import sys

from harness.cli import program

if __name__ == "__main__":
    sys.exit(program())
