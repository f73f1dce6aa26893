"""Asks a judge about saved answers. The folder is not called `judge`, since `harness.judge` is the function."""
