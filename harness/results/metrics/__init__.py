"""Scores each run's answers by metrics, by which settings are ranked."""
