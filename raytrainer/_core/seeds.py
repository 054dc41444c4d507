"""Derives seeds from the position in the run, so that they never depend on the worker."""

import hashlib
import random
import sys

import numpy as np


def derive_seed(*position: int | str) -> int:
    """Hash a position in the run to a 32-bit seed. torch's CPU generator ignores any higher bits."""
    text = "/".join(map(str, position))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=4).digest(), "little")


def seed_generators(seed: int) -> None:
    """Seed the CPU generators only. `torch.manual_seed` would also visit every other device type."""
    if torch := sys.modules.get("torch"):  # If torch isn't imported, nothing uses its generator.
        torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
