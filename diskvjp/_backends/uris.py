"""From what people type to one clean URI for each place.

The clean forms are an absolute path (npy), `zarr://` and an absolute path, `memory://`, an fsspec
URL, and `zarr+` and an fsspec URL. No error here quotes more of a URI than its scheme, since a
malformed one can hold a password anywhere.
"""

import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from .base import Backend

Factory = Callable[[str, dict[str, Any]], Backend]

factories: dict[str, Factory] = {}
"""The backends of third parties, by scheme."""

_PATH_SCHEMES = ("file", "local", "npy", "zarr")
_OWN_SCHEMES = (*_PATH_SCHEMES, "memory")
_SCHEME = r"[A-Za-z][A-Za-z0-9+._-]+"  # One letter alone is a Windows drive.
_URL = re.compile(rf"({_SCHEME})://(.*)", re.DOTALL)
_HOST_AND_PORT = re.compile(r"(\[[^\]]+\]|[^:\[\]]+)(:[0-9]{1,5})?")


def register_backend(scheme: str, factory: Factory) -> None:
    """Make URIs that begin with `scheme://` open a backend of your own.

    Args:
        scheme: Such as `"tape"`. It replaces an earlier registration, or an fsspec protocol.
        factory: Called as `factory(uri, storage_options)` for each store that is opened. It returns
            a `Backend`, and raises if the place cannot be written.
    """
    if not re.fullmatch(_SCHEME, scheme):
        raise ValueError(f"scheme must be a name such as 'tape', but it is {scheme!r}.")
    if scheme.lower().partition("+")[0] in _OWN_SCHEMES:
        raise ValueError(f"The scheme {scheme!r} is built in. Register under another name.")
    if not callable(factory):
        raise TypeError("factory must be callable as factory(uri, storage_options).")
    factories[scheme.lower()] = factory


def from_environment(variable: str) -> str | None:
    """Return a variable's value without blanks and quotes around it, or `None` if that is empty."""
    return os.environ.get(variable, "").strip(" \t\r\n'\"") or None


def default_uri() -> str:
    """Return the store to use when no call names one. The temp folder would often be RAM."""
    if from_environment("DISKVJP_STORE"):
        try:
            return normalize_uri(os.environ["DISKVJP_STORE"])
        except ValueError as error:
            raise ValueError(f"DISKVJP_STORE does not name a store. {error}") from None
    user = f"-{os.getuid()}" if hasattr(os, "getuid") else ""
    for variable in ("SLURM_TMPDIR", "SCRATCH"):
        if folder := os.environ.get(variable, "").strip():
            return _clean_path("", os.path.join(folder, f"diskvjp{user}"))
    import platformdirs

    return _clean_path("", platformdirs.user_cache_dir("diskvjp", appauthor=False))


def normalize_uri(uri: str | os.PathLike[str]) -> str:
    """Return the clean, absolute form of a URI or path. It may still hold credentials.

    Raises:
        TypeError: `uri` is neither text nor a path.
        ValueError: `uri` is malformed, or its scheme is unknown.
    """
    if isinstance(uri, os.PathLike):
        text = os.fsdecode(uri)
    elif isinstance(uri, str):
        text = uri.strip()
        if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
            text = text[1:-1].strip()
    else:
        raise TypeError(f"A store is named by a URI or a path, not by {type(uri).__name__}.")

    if match := _URL.fullmatch(text):
        clean = _clean_url(match[1].lower(), match[2])
    else:
        _reject_broken_url(text)
        clean = _clean_path("", text)
    _reject_control_characters(clean)
    # The slash guards a final blank from being stripped next time.
    return clean + "/" if clean[-1].isspace() else clean


def split_scheme(uri: str) -> tuple[str, str]:
    """Return the scheme of a clean URI, and what follows `://`."""
    match = _URL.fullmatch(uri)
    return (match[1], match[2]) if match else ("npy", uri)


def _clean_url(scheme: str, rest: str) -> str:
    if scheme in factories or scheme == "memory":
        return f"{scheme}://{rest.rstrip('/')}"
    is_zarr = scheme.startswith("zarr+")
    scheme = scheme.removeprefix("zarr+")
    if scheme in _PATH_SCHEMES:
        if scheme == "file":  # As `Path.as_uri` writes it.
            rest = unquote(re.sub("^localhost(?=/)", "", rest), errors="surrogateescape")
        _reject_broken_url(rest)
        return _clean_path("zarr" if is_zarr else scheme, rest)
    if not _is_fsspec_scheme(scheme):
        known = ", ".join(["npy", "zarr", "memory", *factories])
        raise ValueError(
            f"The store's scheme, {scheme!r}, is unknown. Use a path, one of {known}, or an fsspec "
            "protocol such as s3, gs, az or sftp."
        )
    url = f"{scheme}://{_clean_remote(scheme, rest)}"
    return f"zarr+{url}" if is_zarr or url.endswith(".zarr") else url


def _clean_path(scheme: str, path: str) -> str:
    if not path:
        raise ValueError("The store's path is empty. Name a folder.")
    _reject_control_characters(path)
    if os.name == "nt":
        path = re.sub(r"^/(?=[A-Za-z]:)", "", path)
    path = re.sub("^//", "/", os.path.abspath(os.path.expanduser(path)))
    for name in path.split(os.sep):
        if name.endswith(":") and _is_known_scheme(name[:-1]):
            raise _missing_slashes(name[:-1])
    if path.endswith(".zarr"):
        return f"{'npy' if scheme == 'npy' else 'zarr'}://{path}"
    return f"zarr://{path}" if scheme == "zarr" else path


def _clean_remote(scheme: str, rest: str) -> str:
    authority, _, path = rest.partition("/")
    if re.search(r"\?.*=", rest):
        raise ValueError(
            f"The {scheme}:// URI has a query. Give its settings and tokens in storage_options."
        )
    if ":" in authority and "@" in path:
        raise ValueError(
            f"It is unclear where the host begins in the {scheme}:// URI. Write a '/' in a "
            "password as %2F, or give the password and the port in storage_options."
        )
    if not authority and scheme in ("s3", "s3a", "gs", "gcs", "az", "abfs", "sftp", "ssh"):
        raise ValueError(f"The {scheme}:// URI names no bucket or host after its two slashes.")
    if authority and not _HOST_AND_PORT.fullmatch(authority.rpartition("@")[2]):
        raise ValueError(f"The {scheme}:// URI has a malformed bucket, host or port.")
    names = [name for name in path.split("/") if name not in ("", ".")]
    if ".." in names:
        raise ValueError(f"The {scheme}:// URI holds '..'. Write its path in full.")
    return "/".join([authority, *names])


def _reject_broken_url(text: str) -> None:
    """Raise for what was surely meant as a URL, lest it become a local folder."""
    first = text.partition("/")[0]
    if "::" in first and "://" in text:
        raise ValueError("A store cannot be a chain of fsspec URLs. Leave out the part up to '::'.")
    match = re.match(rf"({_SCHEME}):([/\\])?", text)
    if match and (match[2] or _is_known_scheme(match[1])):
        raise _missing_slashes(match[1])
    is_drive = re.match(r"[A-Za-z]:[/\\]", text)
    if not is_drive and (re.search(":.*@|@.*:", first) or re.match("[^/]*://", text)):
        raise ValueError(
            "The store's URI is malformed. Write a URL as scheme://host/path, such as "
            "sftp://user@host/scratch, or begin a local path with './'."
        )


def _reject_control_characters(text: str) -> None:
    if re.search(r"[\x00-\x1f]", text):
        raise ValueError("The store's URI holds a control character. Look for a stray backslash.")


def _missing_slashes(scheme: str) -> ValueError:
    return ValueError(
        f"The store's path holds '{scheme}:', like a URL that has lost a slash, as one does in "
        f"pathlib. Pass it as text that begins with '{scheme}://'."
    )


def _is_known_scheme(scheme: str) -> bool:
    scheme = scheme.lower().removeprefix("zarr+")
    return scheme in _OWN_SCHEMES or scheme in factories or _is_fsspec_scheme(scheme)


def _is_fsspec_scheme(scheme: str) -> bool:
    import fsspec

    return scheme in fsspec.registry or scheme in fsspec.available_protocols()
