import asyncio
import contextlib
import errno
import http.client
import http.server
import shutil
import threading
import types

import pytest
import tenacity

from diskvjp._backends import retries

from . import helpers


@pytest.fixture
def opened():
    """Open backends that hold one record, and close them after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args: stack.enter_context(contextlib.closing(helpers.open_with_record(*args)))


@pytest.fixture
def short_waits(monkeypatch):
    monkeypatch.setattr(retries, "_PAUSES", tenacity.wait_fixed(0.01))


@pytest.fixture(scope="session")
def killed_place(tmp_path_factory):
    path = tmp_path_factory.mktemp("killed")
    code = """
        backends = [open_with_record(f"{kind}://{sys.argv[1]}/{kind}") for kind in ("npy", "zarr")]
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert helpers.run_python(code, path).returncode == -9
    return path


@pytest.fixture(params=["npy", "zarr"])
def dead(request, killed_place, tmp_path):
    """A place that holds what a killed process left: `uri`, `path`, `scratch`, `owner_file`."""
    path = shutil.copytree(killed_place / request.param, tmp_path / "store")
    (file,) = path.glob("diskvjp-*/*.json")
    uri = f"{request.param}://{path}"
    return types.SimpleNamespace(uri=uri, path=path, scratch=file.parent, owner_file=file)


class _Relay(http.server.BaseHTTPRequestHandler):
    def relay(self):
        proxy = self.server
        proxy.requests.append(self.command)
        fault = proxy.faults.pop(0) if proxy.faults else proxy.rule(self)
        if fault != "stall":
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if fault in ("stall", "silence"):
            proxy.is_over.wait()
        if fault in ("stall", "silence", "hang up"):
            return
        if isinstance(fault, tuple):
            status, code = fault
            body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            body = body * (status >= 400)
            headers = {"Content-Length": len(body)}
        else:
            with contextlib.closing(http.client.HTTPConnection(proxy.upstream)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                response = upstream.getresponse()
                status, headers, body = response.status, dict(response.headers), response.read()
            for name in ("Transfer-Encoding", "Connection"):
                headers.pop(name, None)
        if fault in ("cut", "cut unnoticed"):
            body = body[: len(body) // 2]
        if fault == "cut unnoticed":
            del headers["Content-Length"]
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass


@pytest.fixture
def relay():
    """Start a relay to a server on loopback, which lists `requests`.

    It gives each the next of its `faults`, or else whatever its `rule(request)` returns.
    """

    def start(upstream_url):
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Relay, bind_and_activate=False)
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        server.upstream = upstream_url.removeprefix("http://")
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests, server.faults, server.is_over = [], [], threading.Event()
        server.rule = lambda request: None

        def stop():
            server.is_over.set()
            server.shutdown()
            server.server_close()

        server.stop = stack.callback(stop)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def proxy(s3, relay):
    """A relay to the S3 server."""
    server = relay(s3.endpoint_url)
    server.storage_options = s3.storage_options | {"endpoint_url": server.url}
    return server


@pytest.fixture
def sftp(tmp_path, tmp_path_factory, monkeypatch):
    """An SFTP server on loopback whose root is `path`, and whose key is in `known_hosts`."""
    pytest.importorskip("paramiko")
    asyncssh = pytest.importorskip("asyncssh")
    connections, key = [], asyncssh.generate_private_key("ssh-ed25519")

    class Server(asyncssh.SSHServer):
        def connection_made(self, connection):
            connections.append(connection)

        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return (username, password) == ("tester", "pa/ss@word")

    class Files(asyncssh.SFTPServer):
        def write(self, *args):
            if place.is_full:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(*args)

    async def start():
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=Server,
            server_host_keys=[key],
            sftp_factory=lambda channel: Files(channel, chroot=bytes(tmp_path)),
            config=None,
            gss_host=None,
        )

    async def hang_up():
        for connection in list(connections):
            connection.abort()
            await connection.wait_closed()

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    server = run(start())
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(home))
    known_hosts = home / ".ssh" / "known_hosts"
    known_hosts.parent.mkdir()
    known_hosts.write_text(f"[127.0.0.1]:{server.get_port()} {key.export_public_key().decode()}")
    place = types.SimpleNamespace(
        known_hosts=known_hosts,
        is_full=False,
        uri=f"sftp://tester:pa%2Fss%40word@127.0.0.1:{server.get_port()}",
        storage_options={"look_for_keys": False, "allow_agent": False},
        path=tmp_path,
        hang_up=lambda: run(hang_up()),
    )
    yield place
    loop.call_soon_threadsafe(server.close)
    run(hang_up())
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
