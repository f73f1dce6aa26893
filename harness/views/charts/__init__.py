"""Draws the report's charts. Each is a function that yields a `Chart` where it applies."""
