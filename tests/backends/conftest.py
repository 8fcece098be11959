import asyncio
import contextlib
import http.client
import http.server
import shutil
import threading
import types

import pytest

from diskvjp._backends import retries

from . import helpers


@pytest.fixture
def opened():
    """Open backends that hold one record, and close them after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args: stack.enter_context(contextlib.closing(helpers.open_with_record(*args)))


@pytest.fixture
def short_waits(monkeypatch):
    monkeypatch.setattr(retries, "WAITS_SECONDS", (0.001,) * len(retries.WAITS_SECONDS))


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
    """A place that holds what a killed process left: its `uri`, `path`, `scratch` and `mark`."""
    path = shutil.copytree(killed_place / request.param, tmp_path / "store")
    (mark,) = path.glob("diskvjp-*/*.json")
    uri = f"{request.param}://{path}"
    return types.SimpleNamespace(uri=uri, path=path, scratch=mark.parent, mark=mark)


class _Relay(http.server.BaseHTTPRequestHandler):
    def relay(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append(self.command)
        fault = proxy.faults.pop(0) if proxy.faults else None
        if fault == "silence":
            proxy.is_over.wait()
        if fault in ("silence", "hang up"):
            return
        if isinstance(fault, tuple):
            status, code = fault
            body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            headers = {"Content-Length": len(body)}
        else:
            with contextlib.closing(http.client.HTTPConnection(proxy.upstream)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                response = upstream.getresponse()
                status, headers, body = response.status, dict(response.headers), response.read()
            headers.pop("Transfer-Encoding", None)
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


@pytest.fixture
def proxy(s3):
    """A relay to the S3 server that lists `requests` and gives each the next of its `faults`."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Relay, bind_and_activate=False)
    server.request_queue_size = 64
    server.server_bind()
    server.server_activate()
    server.upstream = s3.endpoint_url.removeprefix("http://")
    server.requests, server.faults, server.is_over = [], [], threading.Event()
    endpoint_url = f"http://127.0.0.1:{server.server_port}"
    server.storage_options = s3.storage_options | {"endpoint_url": endpoint_url}

    def stop():
        server.is_over.set()
        server.shutdown()
        server.server_close()

    server.stop = stop
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    stop()


@pytest.fixture
def sftp(tmp_path):
    """An SFTP server on loopback whose root is `path`."""
    pytest.importorskip("paramiko")
    asyncssh = pytest.importorskip("asyncssh")
    connections = []

    class Server(asyncssh.SSHServer):
        def connection_made(self, connection):
            connections.append(connection)

        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return (username, password) == ("tester", "pa/ss@word")

    async def start():
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=Server,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=bytes(tmp_path)),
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
    yield types.SimpleNamespace(
        uri=f"sftp://tester:pa%2Fss%40word@127.0.0.1:{server.get_port()}",
        storage_options={"look_for_keys": False, "allow_agent": False},
        path=tmp_path,
        hang_up=lambda: run(hang_up()),
    )
    loop.call_soon_threadsafe(server.close)
    run(hang_up())
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
