"""Keeps credentials out of errors, logs, params and manifests."""

import os
import re
from typing import Any

HIDDEN = "***"

_SECRET_NAME = re.compile(
    r"(^|[^a-z])(password|passwd|secret|credentials?|api_?key|(access|secret|private)_?key(_id)?)$"
    r"|(^|\.|(access|api|auth|bearer|github|hf|hub|session)[_-]?)token$",
    re.IGNORECASE,
)
_PASSWORD_IN_URI = re.compile(r"(?<=://)[^/\s:@]*:[^\s@]*@")
_SECRET_IN_QUERY = re.compile(
    r"([?&][\w-]*(?:token|secret|password|key|sig|signature)=)[^&\s]+", re.IGNORECASE
)
_SHORTEST_SECRET = 8  # hiding a shorter one would garble ordinary words


def without_credentials(text: str) -> str:
    """Drop them from any URI in `text`. The rest stays as it is, whatever the environment holds."""
    return _SECRET_IN_QUERY.sub(rf"\1{HIDDEN}", _PASSWORD_IN_URI.sub("", text))


def redact(message: str) -> str:
    for secret in sorted(_secrets_in_environment(), key=len, reverse=True):
        message = message.replace(secret, HIDDEN)
    return without_credentials(message)


def redact_param(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return (
        HIDDEN
        if _SECRET_NAME.search(name) or value in _secrets_in_environment()
        else without_credentials(value)
    )


def _secrets_in_environment() -> set[str]:
    return {
        value
        for name, value in os.environ.copy().items()
        if len(value) >= _SHORTEST_SECRET and (name.endswith("_TOKEN") or _SECRET_NAME.search(name))
    }
