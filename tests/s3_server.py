"""A real S3 server on loopback, and a proxy in front of it through which a test cuts the line."""

import contextlib
import itertools
import os
import re
import select
import socket
import subprocess
import threading

import fsspec
from support import ROOT, missing_tool, run_process, wait_until

KEY, SECRET = "tests-own-key", "tests-own-secret"
SETTINGS = {
    "MINIO_ROOT_USER": KEY,
    "MINIO_ROOT_PASSWORD": SECRET,
    "MINIO_UPDATE": "off",
    "MINIO_BROWSER": "off",
    "MINIO_CI_CD": "on",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def variables(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "*",
    }


def program():
    found = run_process(ROOT / "tests/find_minio", timeout=900)
    return missing_tool(found.stderr) if found.returncode else found.stdout.strip()


@contextlib.contextmanager
def running(folder):
    """Yields its port."""
    port = free_port()
    settings = {**SETTINGS, "HOME": str(folder)}
    command = [program(), "server", "--quiet", f"--address=127.0.0.1:{port}", folder / "data"]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, env=settings, stdout=log, stderr=log) as server,
    ):

        def is_ready():
            with contextlib.suppress(Exception):
                return client(port).ls("") is not None

        try:
            wait_until(is_ready, server, seconds=60)
            yield port
        finally:
            server.kill()


def client(port):
    """For a test's own look at the bucket."""
    return fsspec.filesystem(
        "s3",
        key=KEY,
        secret=SECRET,
        endpoint_url=f"http://127.0.0.1:{port}",
        client_kwargs={"region_name": "us-east-1"},
        use_listings_cache=False,
    )


class Line(contextlib.AbstractContextManager):
    """Passes connections on to a port, except while `is_cut`.

    `on_request` sees the bytes that a client sends, before the server does, and may cut the line.
    If `loses_answer` is true of them, the server gets the request, but the client no answer.
    `own_answer` may return a whole response, which the client gets in place of the server's.
    """

    def __init__(self, port):
        self.is_cut = False
        self.on_request = lambda data: None
        self.loses_answer = lambda data: False
        self.own_answer = lambda data: None
        self._target = "127.0.0.1", port
        self._server = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"http://127.0.0.1:{self._server.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._server.accept()
                threading.Thread(target=self._relay, args=[near], daemon=True).start()

    def _relay(self, near):
        with contextlib.suppress(OSError), near, socket.create_connection(self._target) as far:
            for each in (near, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            is_answer_lost = False
            while True:
                for source in select.select([near, far], [], [])[0]:
                    data = source.recv(2**20)
                    if source is near:
                        self.on_request(data)
                        if answer := self.own_answer(data):
                            near.sendall(answer)
                            return
                        is_answer_lost = is_answer_lost or self.loses_answer(data)
                    if self.is_cut or not data or (is_answer_lost and source is far):
                        return
                    (far if source is near else near).sendall(data)

    def __exit__(self, *exception):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()


def contents(bucket, url):
    """Every object below a URL, by its relative name."""
    root, found = url.removeprefix("s3://"), {}
    for path in bucket.fs.find(root):
        with contextlib.suppress(FileNotFoundError):
            found[path.removeprefix(f"{root}/")] = bucket.fs.cat_file(path)
    return found


def upload(bucket, files, url):
    bucket.fs.pipe({f"{url}/{name}": content for name, content in files.items()})
    return url


def download(bucket, url, folder):
    for name, content in contents(bucket, url).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@contextlib.contextmanager
def kill_points(bucket, url, every=1, request=rb"(PUT|DELETE) "):
    """Yields a list that gets the objects as a kill would leave them, at every n-th request."""
    states, numbers, one_at_a_time = [], itertools.count(1), threading.Lock()

    def look(data):
        if re.match(request, data) and b"/claims/" not in data[:200]:
            with one_at_a_time:
                if next(numbers) % every == 0:
                    states.append(contents(bucket, url))

    bucket.line.on_request = look
    try:
        yield states
    finally:
        bucket.line.on_request = lambda data: None
