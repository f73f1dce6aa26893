"""Carries out each command from start to end, for the command line and for Python alike."""
