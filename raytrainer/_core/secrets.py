"""Keeps credentials out of errors, logs, params and manifests."""

import os
import re
from typing import Any

HIDDEN = "***"

# This is matched against a name in snake_case.
_SECRET_NAME = re.compile(
    r"pass(word|wd|phrase)|connection_string|(^|_)(secret|credentials?)(_|$)"
    r"|(^|_)(api_?key|(access|secret|private)_?key(_id)?)$"
    r"|(^|(^|_)(access|api|auth|bearer|github|hf|hub|session)_?)token$"
)
_PATH_NAME = re.compile(r"_(dir|file|path)$")
# Names such as pad_token are ordinary settings, so these count as secret only if the value looks random.
_AMBIGUOUS_NAME = re.compile(r"_(token|key)$")
_RANDOM_VALUE = re.compile(r"(?=.*\d)[\w+/=.:-]{16,}")
# A password may contain slashes and @, but host:21/ is a port. Outside HTTP, a bare name before the @ is a user
# or a container, and is kept.
_LOGIN_IN_URI = re.compile(
    r"(?<=://)[^/\s:@]*:(?!\d+/)[^\s@]*@([^/\s@]*@)*|((?<=http://)|(?<=https://))[^/\s]*@"
)
_SECRET_IN_QUERY = re.compile(
    r"([?&][\w-]*(?:token|secret|password|key|sig|signature)=)[^&\s]+", re.IGNORECASE
)
_MIN_SECRET_LENGTH = 8  # Hiding shorter values would garble ordinary words.


def without_credentials(text: str) -> str:
    """Remove credentials from the URIs in `text`. Unlike `redact`, this doesn't depend on the environment."""
    return _SECRET_IN_QUERY.sub(rf"\1{HIDDEN}", _LOGIN_IN_URI.sub("", text))


def redact(message: str) -> str:
    for secret in sorted(_secrets_in_environment(), key=len, reverse=True):
        message = message.replace(secret, HIDDEN)
    return without_credentials(message)


def redact_param(name: str, value: Any) -> Any:
    if isinstance(value, str):
        hidden = _is_secret(name, value) or value in _secrets_in_environment()
        return HIDDEN if hidden else without_credentials(value)
    return HIDDEN if type(value) is int and "pass" in name.lower() and _is_secret(name, str(value)) else value


def _is_secret(name: str, value: str) -> bool:
    words = re.sub(r"\W|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if _PATH_NAME.search(words):
        return False
    last_part = re.sub(r"\W", "_", name.rpartition(".")[2]).lower()
    named = any(map(_SECRET_NAME.search, (words, last_part)))
    return named or bool(_AMBIGUOUS_NAME.search(words) and _RANDOM_VALUE.fullmatch(value))


def _secrets_in_environment() -> set[str]:
    return {
        value
        for name, value in os.environ.copy().items()
        if len(value) >= _MIN_SECRET_LENGTH and (name.endswith("_TOKEN") or _is_secret(name, value))
    }
