"""Asks an autoscaler for nodes where no pending actor does. Ray Data would overwrite `request_resources`."""

from collections.abc import Mapping, Sequence

import ray
from ray.util.placement_group import PlacementGroup


class Demand:
    """Pending placement groups. They hold nothing until they fit, and must then be withdrawn."""

    def __init__(self) -> None:
        self._groups: list[PlacementGroup] = []

    def __bool__(self) -> bool:
        return bool(self._groups)

    def add(self, bundles: Sequence[Mapping[str, float]]) -> None:
        """Room for all these at once."""
        self._groups.append(ray.util.placement_group([{k: v for k, v in b.items() if v} for b in bundles]))

    def is_met(self) -> bool:
        return any(ray.util.placement_group_table(group)["state"] == "CREATED" for group in self._groups)

    def withdraw(self) -> None:
        while self._groups:
            ray.util.remove_placement_group(self._groups.pop())
