"""`TurnRecord.held` in two arrays. As tuples, its ranges would be the largest part of a saved turn."""

import itertools
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

Range = tuple[int, int, float]


class PackedRanges(Sequence[Range]):
    """Ranges that follow one another from 0, each with a share in thousandths."""

    __slots__ = ("_thousandths", "_widths")

    def __init__(self, widths: Sequence[int], thousandths: Sequence[int]) -> None:
        self._widths = array("I", widths)
        self._thousandths = array("H", thousandths)

    @classmethod
    def of(cls, ranges: Sequence[Range]) -> Self | None:
        """None where packing would change them."""
        with suppress(OverflowError, ValueError):
            packed = cls([stop - start for start, stop, _ in ranges], [round(1000 * share) for _, _, share in ranges])
            if packed == ranges:
                return packed
        return None

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        with suppress(OverflowError, TypeError, KeyError):
            if len(data["widths"]) == len(data["thousandths"]):
                return cls(data["widths"], data["thousandths"])
        raise ValueError("its held is not valid")

    def as_data(self) -> dict[str, list[int]]:
        return {"widths": self._widths.tolist(), "thousandths": self._thousandths.tolist()}

    def __iter__(self) -> Iterator[Range]:
        edges = [0, *itertools.accumulate(self._widths)]
        return zip(edges, edges[1:], (share / 1000 for share in self._thousandths), strict=False)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self)[index]
        start = sum(self._widths[:index])
        return start, start + self._widths[index], self._thousandths[index] / 1000

    def __len__(self) -> int:
        return len(self._widths)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)

    def __repr__(self) -> str:
        return repr(tuple(self))
