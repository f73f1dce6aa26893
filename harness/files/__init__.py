"""Reads and writes files safely: their size limits, their text, their YAML, and atomic replacement."""
