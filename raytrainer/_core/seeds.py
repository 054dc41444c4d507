"""Seeds are a function of the place in the run, never of the worker."""

import hashlib
import random
import sys

import numpy as np


def derive_seed(*place: int | str) -> int:
    """Hash a place to 32 bits: torch's CPU generator ignores any more."""
    text = "/".join(map(str, place))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=4).digest(), "little")


def seed_generators(seed: int) -> None:
    """Those of the CPU. `torch.manual_seed` would also walk every other device type."""
    if torch := sys.modules.get("torch"):  # if nothing has imported it, nothing draws on it
        torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
