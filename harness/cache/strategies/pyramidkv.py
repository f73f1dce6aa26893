"""`cache=pyramidkv`."""

from harness.cache.strategies.base import Allocation, Schedule
from harness.cache.strategies.snapkv import SnapKV


class PyramidKV(SnapKV):
    """SnapKV's score, with budgets that fall from the first layer to the last (arXiv 2406.02069)."""

    schedule: Schedule = "auto"
    allocation: Allocation = "pyramid"
