"""Builds tables from saved runs. It imports no torch."""
