"""Seeds are a function of the place in the run, never of the worker."""

import hashlib


def derive_seed(*place: int | str) -> int:
    """Hash a place to 32 bits: torch's CPU generator ignores any more."""
    text = "/".join(map(str, place))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=4).digest(), "little")
