"""S3 servers on loopback: moto, which `make install` brings, and SeaweedFS, which is a real store."""

import asyncio
import json
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import s3fs

from tests.processes import BIN, Job, free_port

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

KEY, SECRET = "dummy-access-key", "dummy-secret-7f3a9c"
WEED = shutil.which("weed", path=f"{BIN.parent / 'seaweedfs/bin'}{os.pathsep}{os.environ['PATH']}")

ON_MOTO = pytest.param("moto")
ON_SEAWEEDFS = pytest.param("seaweedfs", marks=pytest.mark.programs)
"""Values for `on_servers`. A test that names no server gets moto."""


def on_servers(*servers):
    """Runs a test once on each of these servers, which it reaches through the `bucket` fixture."""
    return pytest.mark.parametrize("bucket", servers, indirect=True)


class S3Server:
    """moto, which keeps its objects in memory and checks no credentials."""

    def __init__(self, host="127.0.0.1"):
        self.host, self.port = host, free_port()
        self._folder = tempfile.TemporaryDirectory()
        self._command = self._server_command()
        self.client = s3fs.S3FileSystem(**self.options(), use_listings_cache=False, skip_instance_cache=True)

    def __enter__(self):
        self._start()
        return self

    def __exit__(self, *_):
        self._job.kill()
        self._folder.cleanup()

    def options(self, port=None):
        return {"endpoint_url": f"http://{self.host}:{port or self.port}", "key": KEY, "secret": SECRET}

    @contextmanager
    def frozen(self):
        self._job.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._job.process.send_signal(signal.SIGCONT)

    def _server_command(self):
        return [sys.executable, "-P", Path(__file__).with_name("moto_server.py"), "-H", self.host, "-p", self.port]

    def _start(self):
        self._job = Job(self._command)
        try:
            self._job.wait_until(self._takes_writes, deadline=90)
        except BaseException:
            self._job.kill()
            raise

    def _takes_writes(self):
        with suppress(Exception):
            self.client.makedirs("ready", exist_ok=True)
            self.client.pipe_file("ready/probe", b"x" * 4096)
            return True
        return False


class SeaweedServer(S3Server):
    """SeaweedFS, which keeps its objects on disk, checks credentials, and creates a missing bucket."""

    @contextmanager
    def stopped(self):
        """Ended and started again."""
        self._job.kill()
        try:
            yield
        finally:
            self._start()

    def _server_command(self):
        if not WEED:
            pytest.skip("needs SeaweedFS, as `weed` on the path or in .venv/seaweedfs/bin")
        folder = Path(self._folder.name)
        rights = ["Admin", "Read", "Write", "List"]
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": rights}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        services = ("master.port", "volume.port", "filer.port")
        ports = set()
        while len(ports) < 7:
            ports |= {free_port()} - {self.port}
        flags = {
            "dir": folder,
            "ip": self.host,
            "ip.bind": self.host,
            "master.telemetry": "false",
            "master.peers": "none",  # else it waits for an election
            "master.volumeSizeLimitMB": 256,
            "volume.max": 400,
            "s3": "true",
            "s3.port": self.port,
            "s3.port.iceberg": 0,
            "s3.config": folder / "s3.json",
            "filer.localSocket": folder / "filer.sock",
            "s3.localSocket": folder / "s3.sock",
            **dict(zip([*services, *(f"{name}.grpc" for name in (*services, "s3.port"))], ports, strict=True)),
        }
        return [WEED, "server", *(f"-{name}={value}" for name, value in flags.items())]


class Bucket:
    """A fresh prefix. SeaweedFS takes seconds to open each new bucket, so all tests share one."""

    def __init__(self, server):
        self.server, self.client = server, server.client
        self.url = f"s3://ready/{uuid.uuid4().hex}"

    def access(self, port=None):
        return f"storage_options={json.dumps(self.server.options(port))}"

    def environment(self):
        options = self.server.options()
        return {"AWS_ENDPOINT_URL": options["endpoint_url"], "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}

    def upload(self, folder, name):
        self.client.pipe({f"{self.url}/{name}/{f.relative_to(folder)}": f.read_bytes() for f in folder.rglob("*.*")})
        return f"{self.url}/{name}"

    def download(self, name, folder):
        self.client.get(f"{self.url}/{name}", str(folder), recursive=True)
        return folder

    def files(self, pattern):
        return self.client.glob(f"{self.url}/{pattern}")


class Relay:
    """Stands before the server, delays each request, and counts what comes back."""

    def __init__(self, server, delay=0.0, listener=None, *, fails=lambda request: False, upload_rate=None):
        """It answers 503 where `fails(request)`, and passes on `upload_rate` bytes a second on each connection."""
        self._server, self._delay, self._fails, self._upload_rate = server, delay, fails, upload_rate
        self._socket = listener or socket.create_server(("127.0.0.1", 0))
        self.port, self.requests, self.downloaded = self._socket.getsockname()[1], [], 0

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._listener = self._loop.run_until_complete(asyncio.start_server(self._relay, sock=self._socket))
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result(10)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(10)
        self._loop.close()

    async def _close(self):
        self._listener.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _relay(self, from_client, to_client):
        with ExitStack() as stack, suppress(OSError, asyncio.CancelledError):
            stack.callback(to_client.close)
            from_server, to_server = await asyncio.open_connection(self._server.host, self._server.port)
            stack.callback(to_server.close)
            await asyncio.gather(self._ask(from_client, to_server, to_client), self._answer(from_server, to_client))

    async def _ask(self, reader, writer, to_client):
        while data := await reader.read(1 << 20):
            if data.startswith((b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /")):
                self.requests.append(request := data.partition(b" HTTP/")[0].decode())
                await asyncio.sleep(self._delay)
                if self._fails(request):
                    to_client.write(
                        b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
                    )
                    break
            if self._upload_rate:
                await asyncio.sleep(len(data) / self._upload_rate)
            writer.write(data)
            await writer.drain()
        writer.close()

    async def _answer(self, reader, writer):
        while data := await reader.read(1 << 20):
            self.downloaded += len(data)
            writer.write(data)
            await writer.drain()
        writer.close()
