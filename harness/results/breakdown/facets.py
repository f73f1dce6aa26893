"""Shares a breakdown's groups out among panels, or among a table's rows."""

from collections.abc import Sequence
from typing import Any

from harness.results.breakdown.dimensions import Dimension, in_order
from harness.results.breakdown.grouping import Group

Place = tuple[Any, ...]


def place_of(group: Group, dimensions: Sequence[Dimension]) -> Place:
    return tuple(group.place[dimension.name] for dimension in dimensions)


def places_in_order(groups: Sequence[Group], dimensions: Sequence[Dimension]) -> list[Place]:
    """Gives each combination of the dimensions' values once. One to which a key does not apply comes first."""
    orders = [[None, *in_order(group.place[dimension.name] for group in groups)] for dimension in dimensions]
    places = {place_of(group, dimensions) for group in groups}
    return sorted(places, key=lambda place: [order.index(value) for order, value in zip(orders, place, strict=True)])


def _words_of(place: Place, dimensions: Sequence[Dimension]) -> str:
    pairs = zip(dimensions, place, strict=True)
    return " ".join(dimension.words(value) for dimension, value in pairs if value is not None)


def facets_of(groups: Sequence[Group], dimensions: Sequence[Dimension]) -> dict[str, list[Group]]:
    """Gives each panel's groups, by its title. A run to which a key does not apply is in the panel of each value."""
    places = places_in_order(groups, dimensions)
    panels = [place for place in places if not any(other != place and _fits(place, other) for other in places)]
    return {
        _words_of(panel, dimensions): [group for group in groups if _fits(place_of(group, dimensions), panel)]
        for panel in panels
    }


def _fits(place: Place, panel: Place) -> bool:
    return all(value is None or value == wanted for value, wanted in zip(place, panel, strict=True))
