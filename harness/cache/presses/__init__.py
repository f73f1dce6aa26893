"""Builds and runs the presses of NVIDIA's kvpress, for `cache=kvpress`. kvpress is an extra, so it is imported late."""
