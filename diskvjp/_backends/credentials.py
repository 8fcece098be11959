"""Keeping passwords and tokens out of logs and errors."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

AZURE_SCHEMES = ("az", "abfs", "abfss")
"""Schemes in which a name before '@' is a container, not a user."""

_HIDDEN = "***"
_URL = re.compile(r"(?P<head>\W*(?P<scheme>[A-Za-z][\w+.:-]+?):[/\\]+)(?P<rest>.*)", re.DOTALL)
_URL_IN_TEXT = re.compile(r"[A-Za-z][\w+.-]*://\S+")
_QUERY = re.compile(r"\?.*=.*", re.DOTALL)
_SECRET_NAME = re.compile("key|secret|token|pass|cred|auth|connection_string", re.IGNORECASE)


def redact(uri: str | os.PathLike[str]) -> str:
    """Return a URI without its user, password and query. It need not be well formed."""
    text = os.fspath(uri)
    match = _URL.fullmatch(text)
    if not match or os.path.isabs(text):
        return text
    user, rest = _split_user(match["rest"])
    is_container = match["scheme"].split("+")[-1] in AZURE_SCHEMES and ":" not in user
    if user:
        rest = f"{user if is_container else _HIDDEN}@{rest}"
    if _QUERY.search(user):  # The last '@' may lie inside the query.
        rest = _HIDDEN
    return match["head"] + _QUERY.sub(f"?{_HIDDEN}", rest)


def describe(error: BaseException, uri: str, storage_options: Mapping[str, Any]) -> str:
    """Return one line on a driver's error, less the credentials that the driver was given."""
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    secrets = {*_secrets_in_uri(uri), *_secrets_in_options(storage_options)} - {""}
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, _HIDDEN).replace(repr(secret)[1:-1], _HIDDEN)
    return " ".join(_URL_IN_TEXT.sub(lambda url: redact(url[0]), text).split())


def _split_user(rest: str) -> tuple[str, str]:
    """Split at the last '@' that may end a password, which may itself hold '/' and '@'."""
    authority, slash, path = rest.partition("/")
    if ":" in authority:
        user, _, rest = rest.rpartition("@")
        return user, rest
    user, _, host = authority.rpartition("@")
    return user, host + slash + path


def _secrets_in_uri(uri: str) -> Iterator[str]:
    if match := _URL.fullmatch(uri):
        user, rest = _split_user(match["rest"])
        name, _, password = user.partition(":")
        # A name or a value in the query may be a token, but a short one would garble the message.
        tokens = [name, *re.findall(r"[?&][\w-]+=([^&]*)", rest)]
        for secret in [password, *(token for token in tokens if len(token) >= 6)]:
            yield from (secret, unquote(secret))


def _secrets_in_options(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets_in_options(item, is_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in_options(item, is_secret)
    elif isinstance(value, str | bytes):
        text = os.fsdecode(value)
        yield from [text] if is_secret else _secrets_in_uri(text)
