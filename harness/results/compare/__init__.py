"""Compares each run with its baseline."""
