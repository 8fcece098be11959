"""One way to call any fsspec file system from many threads, and what each service needs besides.

A driver makes one attempt, since nested retries multiply into hours, and drops a connection that
has made no progress for `STALL_SECONDS`.
"""

import asyncio
import contextlib
import errno
import functools
import inspect
import io
import logging
import os
import selectors
import socket
import threading
import weakref
from collections.abc import Coroutine
from typing import Any
from urllib.parse import unquote

import fsspec
from fsspec.config import apply_config

MAX_CALLS_AT_ONCE = 32
STALL_SECONDS = 60.0

_CONNECTING_SECONDS = 5.0
_ONE_REQUEST_BYTES = 2**30  # An upload in parts leaves hidden parts if it is killed.

_log = logging.getLogger("diskvjp")


def resolve(url: str, storage_options: dict[str, Any]) -> tuple[Any, str, dict[str, Any]]:
    """Return the class of a clean URL's file system, the path in it, and the class's arguments.

    fsspec sees the URL only up to its path, in which it would give a meaning to '::', '?' and '#'.
    """
    scheme, _, rest = url.partition("://")
    authority, _, path = rest.partition("/")
    user, _, host = authority.rpartition("@")
    kind = fsspec.get_filesystem_class(scheme)
    options = kind._get_kwargs_from_urls(f"{scheme}://{authority}/")
    if user and _speaks(kind, "s3"):
        options["key"], _, options["secret"] = user.partition(":")
    for name in options.keys() & {"username", "password", "key", "secret"}:
        options[name] = unquote(options[name])
    if ":" in user or _speaks(kind, "s3"):
        authority = host
    top = kind._strip_protocol(f"{scheme}://{authority}/x").removesuffix("x")
    return kind, top + path, apply_config(kind, options | storage_options)


def make_driver(kind: Any, options: dict[str, Any]) -> "Driver":
    """Return the driver that suits a class of file system."""
    special = {"s3": _S3Driver, "gs": _GcsDriver, "abfs": _AzureDriver, "sftp": _SftpDriver}
    general = _AsyncDriver if kind.async_impl else Driver
    driver = next((special[scheme] for scheme in special if _speaks(kind, scheme)), general)
    return driver(kind, options | {"skip_instance_cache": True})


def _speaks(kind: Any, scheme: str) -> bool:
    return scheme in ([kind.protocol] if isinstance(kind.protocol, str) else kind.protocol)


class Driver:
    """A blocking file system, with an instance for each call in flight: few can be shared."""

    def __init__(self, kind: Any, options: dict[str, Any]) -> None:
        self._kind, self._options = kind, options
        self._idle: list[Any] = []

    def call(self, method: str, timeout_seconds: float | None, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the file system, with no listing cached.

        There is one more, `remove(paths)`, for files that need not exist. fsspec's `rm` would take
        their names for globs.
        """
        if method == "remove":
            for path in args[0]:
                with contextlib.suppress(FileNotFoundError):
                    self.call("rm_file", timeout_seconds, path)
            return None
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


class _SftpDriver(Driver):
    """paramiko. fsspec's class trusts any host, waits for ever, and for a reply to every 32 KiB."""

    def __init__(self, kind: Any, options: dict[str, Any]) -> None:
        import paramiko

        class Refuse(paramiko.MissingHostKeyPolicy):
            def missing_host_key(self, client: Any, hostname: str, key: Any) -> None:
                raise ValueError(
                    f"The host key of {hostname} is not in ~/.ssh/known_hosts. Connect once with "
                    "ssh, and check the fingerprint that it shows. To trust any host, pass "
                    "storage_options={'host_key_policy': 'auto_add'}."
                )

        policies = {"auto_add": paramiko.AutoAddPolicy, "warning": paramiko.WarningPolicy}
        policy = options.pop("host_key_policy", None) or "reject"
        policy = (policies | {"reject": Refuse})[policy] if isinstance(policy, str) else policy

        def connect(fs: Any) -> None:
            fs.client = paramiko.SSHClient()
            fs.client.set_missing_host_key_policy(policy)
            for file in ("/etc/ssh/ssh_known_hosts", "~/.ssh/known_hosts"):
                with contextlib.suppress(OSError):
                    fs.client.load_system_host_keys(os.path.expanduser(file))
            try:
                fs.client.connect(fs.host, **fs.ssh_kwargs)
                _limit_stalls(fs.client.get_transport().sock)
                fs.ftp = fs.client.open_sftp()
            except BaseException as error:
                fs.client.close()
                if isinstance(error, paramiko.BadHostKeyException):
                    raise ValueError(
                        f"The host key of {fs.host} is not the one in ~/.ssh/known_hosts. Ask "
                        "whoever runs the server whether it has changed."
                    ) from None
                raise

        limits = dict.fromkeys(("timeout", "banner_timeout"), _CONNECTING_SECONDS)
        super().__init__(type(kind.__name__, (kind,), {"_connect": connect}), limits | options)

    def _call(
        self, fs: Any, method: str, timeout_seconds: float | None, *args: Any, **kwargs: Any
    ) -> Any:
        fs.ftp.get_channel().settimeout(timeout_seconds or STALL_SECONDS)
        try:
            if method == "pipe_file":
                return fs.ftp.putfo(io.BytesIO(args[1]), args[0])
            if method == "cat_file":
                fs.ftp.getfo(args[0], data := io.BytesIO())
                return data.getvalue()
            return (fs.ftp.remove if method == "rm_file" else getattr(fs, method))(*args, **kwargs)
        except OSError as error:
            # SFTP has one status, "Failure", for all but a missing file and a denial.
            if type(error) is not OSError or error.errno or fs.ftp.get_channel().closed:
                raise
            if method == "mkdir" and fs.exists(args[0]):
                raise FileExistsError(args[0]) from None
            if method in ("pipe_file", "mkdir"):
                cause = f"The server could not write ({error}), so its disk or quota is likely full"
                raise OSError(errno.ENOSPC, cause) from None
            raise OSError(errno.EINVAL, f"The server refused {method} ({error})") from None

    def _hang_up(self, fs: Any) -> None:
        fs.client.close()


class _AsyncDriver(Driver):
    """One instance, whose coroutines share this process's event loop."""

    def __init__(self, kind: Any, options: dict[str, Any]) -> None:
        self._loop = _event_loop(os.getpid())
        self._fs = kind(**options | {"loop": self._loop})

    def call(self, method: str, timeout_seconds: float | None, *args: Any, **kwargs: Any) -> Any:
        call = self._remove(*args) if method == "remove" else self._await(method, *args, **kwargs)
        return self._run(call, timeout_seconds)

    def close(self) -> None:
        self._run(self._disconnect(), timeout_seconds=1)

    def _run(self, coroutine: Coroutine[Any, Any, Any], timeout_seconds: float | None) -> Any:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result(timeout_seconds)
        except TimeoutError:
            raise TimeoutError("The server did not answer in time.") from None
        finally:
            future.cancel()  # Also on Ctrl-C.

    def _detach_finalizers(self, of: Any) -> None:
        """Leave it to `close` to hang up `of`, the file system or its session.

        A finalizer may run at exit before the store is emptied. Those of adlfs also keep their
        instance alive, and in a forked child wait for ever for the parent's event loop.
        """
        for reference in weakref.getweakrefs(self._fs):
            finalizer = reference.__callback__
            plan = finalizer.peek() if isinstance(finalizer, weakref.finalize) else None
            if plan and any(argument is of for argument in plan[2]):
                finalizer.detach()  # type: ignore[attr-defined]

    async def _await(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if method in ("ls", "size"):
            self._fs.invalidate_cache()
        return await getattr(self._fs, f"_{method}")(*args, **kwargs)

    async def _remove(self, paths: list[str]) -> None:
        calls = (self._await("rm_file", path) for path in paths)
        for result in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(result, Exception) and not isinstance(result, FileNotFoundError):
                raise result

    async def _disconnect(self) -> None:
        """fsspec has no general way but to drop the instance."""


class _S3Driver(_AsyncDriver):
    """s3fs, at one request a call and with no pass over the bytes."""

    def __init__(self, kind: Any, options: dict[str, Any]) -> None:
        config: dict[str, Any] = {
            "retries": {"total_max_attempts": 1},
            "read_timeout": STALL_SECONDS,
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

    async def _disconnect(self) -> None:
        if self._client is not None:
            await self._client.close()

    async def _await(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if self._client is None:
            from botocore.handlers import add_expect_header

            self._client = await self._fs.set_session()
            # "Expect: 100-continue" adds a round trip to every write.
            self._client.meta.events.unregister("before-call.s3", add_expect_header)
        if method == "pipe_file":
            await self._require_bucket(args[0])
            kwargs["chunksize"] = _ONE_REQUEST_BYTES
        return await super()._await(method, *args, **kwargs)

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


class _GcsDriver(_AsyncDriver):
    def __init__(self, kind: Any, options: dict[str, Any]) -> None:
        from aiohttp import ClientTimeout

        limits = ClientTimeout(sock_connect=_CONNECTING_SECONDS, sock_read=STALL_SECONDS)
        # gcsfs fixes its retries in a decorator, and no option reaches them.
        once = type(kind.__name__, (kind,), {"_request": inspect.unwrap(kind._request)})
        super().__init__(once, {"requests_timeout": limits} | options)
        self._session = self._run(self._fs._set_session(), timeout_seconds=None)
        self._detach_finalizers(self._session)

    async def _await(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "pipe_file":
            # In one request, gcsfs puts a line feed after the data, and a server may take a final
            # carriage return for part of it. A chunk of the data's own size takes two requests.
            kwargs["chunksize"] = len(args[1]) if args[1].endswith(b"\r") else _ONE_REQUEST_BYTES
        return await super()._await(method, *args, **kwargs)

    async def _disconnect(self) -> None:
        await self._session.close()


class _AzureDriver(_AsyncDriver):
    def __init__(self, kind: Any, options: dict[str, Any]) -> None:
        limits = {"connection_timeout": _CONNECTING_SECONDS, "read_timeout": STALL_SECONDS}
        super().__init__(kind, limits | options)
        self._fs.service_client._config.retry_policy.total_retries = 0  # adlfs has no option.
        self._detach_finalizers(self._fs)

    async def _disconnect(self) -> None:
        from adlfs.utils import close_credential

        await self._fs.service_client.close()
        if "credential" not in self._fs.storage_options:  # The user's own may still be in use.
            await close_credential(self._fs)


class _EventLoop(asyncio.SelectorEventLoop):
    """fsspec's own loop cannot serve a store.

    It looks up host names in a thread pool, which refuses work by the time that `atexit` handlers
    run, and that is when most stores are emptied. And its epoll descriptor is shared with forked
    children, which can take the parent's sockets off it.
    """

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        try:
            return super().run_in_executor(executor, func, *args)
        except RuntimeError:  # The interpreter is exiting.
            future = self.create_future()
            future.set_result(func(*args))
            return future

    async def sock_connect(self, sock: socket.socket, address: Any) -> None:
        _limit_stalls(sock)
        await super().sock_connect(sock, address)


@functools.cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    loop = _EventLoop(getattr(selectors, "PollSelector", selectors.SelectSelector)())
    # What matters is raised to a caller. The rest is noise, such as a child's unclosed sockets.
    loop.set_exception_handler(lambda _, context: _log.debug("Event loop: %s", context["message"]))
    threading.Thread(target=loop.run_forever, name="diskvjp-remote", daemon=True).start()
    return loop


def _limit_stalls(sock: Any) -> None:
    """The drivers time only their reads. Linux can drop a connection on which sending is stuck."""
    with contextlib.suppress(AttributeError, OSError):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(STALL_SECONDS * 1000))
