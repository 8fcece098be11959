"""One way to call any fsspec file system from many threads, and what each service needs besides."""

import asyncio
import contextlib
import io
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import fsspec
from fsspec.config import apply_config

from . import event_loop

MAX_CALLS_AT_ONCE = 32

_EXTRAS = {
    "s3": ("s3fs", "s3", "s3a"),
    "gcs": ("gcsfs", "gs", "gcs"),
    "azure": ("adlfs", "az", "abfs"),
    "sftp": ("paramiko", "sftp", "ssh"),
}


class Driver(ABC):
    """The calls of an fsspec file system, made safe for threads and given a time limit."""

    def __init__(self, kind: Any, options: dict[str, Any]) -> None:
        self._kind = kind
        self._options = options | {"skip_instance_cache": True}

    @abstractmethod
    def call(self, method: str, *args: Any, timeout_seconds: float | None, **kwargs: Any) -> Any:
        """Call a method of the file system, with no listing cached."""

    def remove(self, paths: Sequence[str], timeout_seconds: float | None) -> None:
        """Remove files that need not exist. fsspec's `rm` would take their names for globs."""
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                self.call("rm_file", path, timeout_seconds=timeout_seconds)

    @abstractmethod
    def close(self) -> None:
        """Hang up."""


def resolve(url: str, storage_options: dict[str, Any]) -> tuple[Any, str, dict[str, Any]]:
    """Return the class of a clean URL's file system, the path in it, and the class's arguments.

    fsspec sees the URL only up to its path, in which it would give a meaning to '::', '?' and '#'.
    """
    scheme, _, rest = url.partition("://")
    authority, _, path = rest.partition("/")
    user, _, host = authority.rpartition("@")
    kind = _import_class(scheme)
    options = kind._get_kwargs_from_urls(f"{scheme}://{authority}/")
    if user and _speaks(kind, "s3"):
        options["key"], _, options["secret"] = user.partition(":")
    for name in options.keys() & {"username", "password", "key", "secret"}:
        options[name] = unquote(options[name])
    if ":" in user or _speaks(kind, "s3"):
        authority = host
    top = kind._strip_protocol(f"{scheme}://{authority}/x").removesuffix("x")
    return kind, top + path, apply_config(kind, options | storage_options)


def make_driver(kind: Any, options: dict[str, Any]) -> Driver:
    """Return the driver that suits a class of file system."""
    if _speaks(kind, "s3"):
        return _S3Driver(kind, options)
    if _speaks(kind, "sftp"):
        return _SftpDriver(kind, options)
    return (_AsyncDriver if kind.async_impl else _BlockingDriver)(kind, options)


def _speaks(kind: Any, scheme: str) -> bool:
    return scheme in ([kind.protocol] if isinstance(kind.protocol, str) else kind.protocol)


def _import_class(scheme: str) -> Any:
    try:
        return fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        for extra, (package, *schemes) in _EXTRAS.items():
            if scheme in schemes:
                raise ImportError(
                    f"{scheme}:// needs the package {package}, which comes with "
                    f"`pip install 'diskvjp[{extra}]'` ({error.__cause__})"
                ) from None
        raise


class _AsyncDriver(Driver):
    """One instance, whose coroutines share the event loop."""

    def __init__(self, kind: Any, options: dict[str, Any]) -> None:
        super().__init__(kind, options)
        self._loop = event_loop.get_loop()
        self._fs = kind(**self._options | {"loop": self._loop})

    def call(self, method: str, *args: Any, timeout_seconds: float | None, **kwargs: Any) -> Any:
        return event_loop.run(self._call(method, *args, **kwargs), self._loop, timeout_seconds)

    def remove(self, paths: Sequence[str], timeout_seconds: float | None) -> None:
        async def remove_all() -> None:
            calls = (self._call("rm_file", path) for path in paths)
            for result in await asyncio.gather(*calls, return_exceptions=True):
                if isinstance(result, Exception) and not isinstance(result, FileNotFoundError):
                    raise result

        event_loop.run(remove_all(), self._loop, timeout_seconds)

    def close(self) -> None:
        self._fs = None  # gcsfs and adlfs hang up when they are collected.

    async def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if method in ("ls", "size"):
            self._fs.invalidate_cache()
        return await getattr(self._fs, f"_{method}")(*args, **kwargs)


class _S3Driver(_AsyncDriver):
    """s3fs, at one request a call and with no pass over the bytes."""

    def __init__(self, kind: Any, options: dict[str, Any]) -> None:
        config: dict[str, Any] = {
            "retries": {"total_max_attempts": 1},  # Nested retries multiply into minutes.
            "max_pool_connections": MAX_CALLS_AT_ONCE,
            # The store has its own checksum, which is ten times faster than these three.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            "s3": {"payload_signing_enabled": False},
        }
        chosen = options.get("config_kwargs") or {}
        config |= chosen | {"s3": config["s3"] | chosen.get("s3", {})}
        # `asynchronous` keeps s3fs from hanging up in an exit handler that may precede the store's.
        super().__init__(kind, options | {"config_kwargs": config, "asynchronous": True})
        self._fs.retries = 1
        self._fs.max_concurrency = 1  # Or each read first asks for the size.
        self._client: Any = None
        self._has_looked_for_bucket = False

    def close(self) -> None:
        if self._client is not None:
            event_loop.run(self._client.close(), self._loop, timeout_seconds=1)

    async def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if self._client is None:
            from botocore.handlers import add_expect_header

            self._client = await self._fs.set_session()
            # "Expect: 100-continue" adds a round trip to every write.
            self._client.meta.events.unregister("before-call.s3", add_expect_header)
        if method == "pipe_file":
            await self._require_bucket(args[0])
            kwargs["chunksize"] = 2**30  # An upload in parts leaves hidden parts if it is killed.
        return await super()._call(method, *args, **kwargs)

    async def _require_bucket(self, path: str) -> None:
        """Some servers, such as SeaweedFS, would make a missing bucket on the first write."""
        if not self._has_looked_for_bucket:
            bucket = self._fs.split_path(path)[0]
            try:
                await self._fs._info(bucket)
            except FileNotFoundError:
                raise FileNotFoundError(f"There is no bucket {bucket!r}.") from None
            except OSError:
                pass  # Credentials for one prefix may not be allowed to ask.
            self._has_looked_for_bucket = True


class _BlockingDriver(Driver):
    """An instance for each call in flight, since few of them can be shared between threads."""

    def __init__(self, kind: Any, options: dict[str, Any]) -> None:
        super().__init__(kind, options)
        self._idle: list[Any] = []

    def call(self, method: str, *args: Any, timeout_seconds: float | None, **kwargs: Any) -> Any:
        try:
            fs = self._idle.pop()
        except IndexError:
            fs = self._kind(**self._options)
        try:
            result = self._call(fs, method, timeout_seconds, *args, **kwargs)
        except (FileNotFoundError, FileExistsError, PermissionError):
            self._idle.append(fs)
            raise
        except BaseException:
            self._hang_up(fs)
            self.close()  # What broke this connection has likely broken the others.
            raise
        self._idle.append(fs)
        return result

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._hang_up(self._idle.pop())

    def _call(
        self, fs: Any, method: str, timeout_seconds: float | None, *args: Any, **kwargs: Any
    ) -> Any:
        fs.invalidate_cache()
        return getattr(fs, method)(*args, **kwargs)

    def _hang_up(self, fs: Any) -> None:
        """fsspec has no general way but to drop the instance."""


class _SftpDriver(_BlockingDriver):
    """paramiko, which by itself waits for ever, and for a reply to every 32 KiB."""

    def __init__(self, kind: Any, options: dict[str, Any]) -> None:
        super().__init__(kind, {"timeout": 5, "banner_timeout": 5} | options)

    def _call(
        self, fs: Any, method: str, timeout_seconds: float | None, *args: Any, **kwargs: Any
    ) -> Any:
        fs.ftp.get_channel().settimeout(timeout_seconds or 60)
        if method == "pipe_file":
            return fs.ftp.putfo(io.BytesIO(args[1]), args[0])
        if method == "cat_file":
            fs.ftp.getfo(args[0], data := io.BytesIO())
            return data.getvalue()
        if method == "rm_file":
            return fs.ftp.remove(*args)
        return getattr(fs, method)(*args, **kwargs)

    def _hang_up(self, fs: Any) -> None:
        fs.client.close()
