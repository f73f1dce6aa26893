"""Turns a sweep's settings into runs with ids, before any weights load."""
