"""A user's strategy that goes by age, with a budget for each head of the tiny model."""

from dataclasses import replace

from harness.cache import Sink


class UnevenSink(Sink):
    def retention(self):
        return replace(super().retention(), head_budgets=((8, 20), (12, 5)))
