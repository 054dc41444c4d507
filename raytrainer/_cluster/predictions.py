"""Predictions as a lazy Ray data set, made by a pool of actors."""

import logging
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import ray
import ray.data

from raytrainer._cluster import feeds, ray_internals, runtime
from raytrainer._cluster.catalogs import as_dataset
from raytrainer._cluster.recipe import Recipe
from raytrainer._data.catalog import Catalog
from raytrainer._data.sources import RayDataset, Tables
from raytrainer._driver.predictor import Predictor

log = logging.getLogger(__name__)

_MICRO_BATCHES_PER_BLOCK = 32


def dataset_of(source: Tables | Catalog | RayDataset) -> Any:
    if isinstance(source, RayDataset):
        return source.dataset
    return ray.data.from_arrow(source.tables) if isinstance(source, Tables) else as_dataset(source)


def predictions(source: Tables | Catalog | RayDataset, recipe: Recipe, kept: Sequence[str]) -> Any:
    """Blocks are cut anew first, so that no micro-batch depends on how Ray split the data."""
    placement, rows = recipe.placement, _MICRO_BATCHES_PER_BLOCK * recipe.plan.batch_size
    offered = ray.cluster_resources()
    for name in (name for name, amount in placement.resources.items() if amount and not offered.get(name)):
        log.warning("The cluster has no %s yet, so the predictions will wait for a node that has.", name)
    blocks = feeds.in_order(dataset_of(source)).repartition(target_num_rows_per_block=rows, strict=True)
    # Still one call at a time, but on the task's own thread, which alone knows the block's number.
    pool = ray.data.ActorPoolStrategy(
        min_size=placement.least,
        max_size=placement.wanted(offered.get("CPU", 0)),
        enable_true_multi_threading=True,
    )
    return blocks.map_batches(
        Predict,
        fn_constructor_args=(recipe, kept, rows),
        batch_size=rows,
        batch_format="pyarrow",
        compute=pool,
        **runtime.resource_options(placement),
    )


class Predict:
    def __init__(self, recipe: Recipe, kept: Sequence[str], block_rows: int) -> None:
        self._recipe, self._kept, self._block_rows = recipe, kept, block_rows
        self._predictor: Predictor | None = None

    def __call__(self, block: pa.Table) -> pa.Table:
        if self._predictor is None:  # not in __init__, where Ray would take an error for a lost actor
            recipe = self._recipe
            make_task, device = recipe.adopt()
            self._predictor = Predictor(make_task, ray.get(recipe.trained), recipe.plan, device, self._kept)
        return self._predictor(block, ray_internals.number_of_this_block() * self._block_rows)
