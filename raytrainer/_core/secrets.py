"""Keeps credentials out of errors, logs, params and manifests."""

import os
import re
from typing import Any

HIDDEN = "***"

# On a name's words, joined by underscores.
_SECRET_NAME = re.compile(
    r"pass(word|wd|phrase)|connection_string|(^|_)(secret|credentials?)(_|$)"
    r"|(^|_)(api_?key|(access|secret|private)_?key(_id)?)$"
    r"|(^|(^|_)(access|api|auth|bearer|github|hf|hub|session)_?)token$"
)
_POINTER_NAME = re.compile(r"_(dir|file|path)$")
# pad_token and label_key are settings that a resume must compare, so under such names the value decides.
_DOUBTFUL_NAME = re.compile(r"_(token|key)$")
_RANDOM_VALUE = re.compile(r"(?=.*\d)[\w+/=.:-]{16,}")
# A password may hold slashes and @, but host:21/ is none. Outside http, a lone name is a user or a container.
_LOGIN_IN_URI = re.compile(
    r"(?<=://)[^/\s:@]*:(?!\d+/)[^\s@]*@([^/\s@]*@)*|((?<=http://)|(?<=https://))[^/\s]*@"
)
_SECRET_IN_QUERY = re.compile(
    r"([?&][\w-]*(?:token|secret|password|key|sig|signature)=)[^&\s]+", re.IGNORECASE
)
_SHORTEST_SECRET = 8  # hiding a shorter one would garble ordinary words


def without_credentials(text: str) -> str:
    """Drop them from any URI in `text`. The rest stays as it is, whatever the environment holds."""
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
    if _POINTER_NAME.search(words):
        return False
    last_part = re.sub(r"\W", "_", name.rpartition(".")[2]).lower()
    named = any(map(_SECRET_NAME.search, (words, last_part)))
    return named or bool(_DOUBTFUL_NAME.search(words) and _RANDOM_VALUE.fullmatch(value))


def _secrets_in_environment() -> set[str]:
    return {
        value
        for name, value in os.environ.copy().items()
        if len(value) >= _SHORTEST_SECRET and (name.endswith("_TOKEN") or _is_secret(name, value))
    }
