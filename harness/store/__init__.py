"""Reads and writes the results folder on disk. No other package knows the format of its files."""
