"""Decode attention in Triton, which reads the pages where they lie. Only `engine/backends/fast_paths.py` imports it."""
