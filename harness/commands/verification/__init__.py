"""Decides whether a rerun has reproduced its saved run."""
