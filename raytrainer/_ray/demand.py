"""Asks Ray's autoscaler for nodes when there is no pending actor to do so."""

from collections.abc import Mapping, Sequence

import ray
from ray.util.placement_group import PlacementGroup


class Demand:
    """A request for resources, made of pending placement groups.

    The groups reserve nothing until they fit, and must then be withdrawn. Ray's `request_resources` is no
    alternative, since Ray Data overwrites it.
    """

    def __init__(self) -> None:
        self._groups: list[PlacementGroup] = []

    def __bool__(self) -> bool:
        return bool(self._groups)

    def add(self, bundles: Sequence[Mapping[str, float]]) -> None:
        """Ask for enough resources to fit all these bundles at once."""
        self._groups.append(ray.util.placement_group([{k: v for k, v in b.items() if v} for b in bundles]))

    def is_met(self) -> bool:
        return any(ray.util.placement_group_table(group)["state"] == "CREATED" for group in self._groups)

    def withdraw(self) -> None:
        while self._groups:
            ray.util.remove_placement_group(self._groups.pop())
