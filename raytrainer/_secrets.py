"""Keeps credentials out of logs, params and manifests."""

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


def redact(text: str) -> str:
    """Drop the credentials from any URI in `text`."""
    return _SECRET_IN_QUERY.sub(rf"\1{HIDDEN}", _PASSWORD_IN_URI.sub("", text))


def redact_param(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return HIDDEN if _SECRET_NAME.search(name) else redact(value)
