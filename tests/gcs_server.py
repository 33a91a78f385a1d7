"""A mock of Cloud Storage's JSON API on loopback, with the requests that gcsfs makes.

It stands in for an emulator, since the one on PyPI ignores `ifGenerationMatch`. Its account has
rights to objects, but none to the bucket itself, as with the role Storage Object Admin.
"""

import collections
import contextlib
import datetime
import http.server
import itertools
import json
import re
import threading
import urllib.parse
import uuid

PAGE_SIZE = 10

Stored = collections.namedtuple("Stored", "content generation updated")
Request = collections.namedtuple("Request", "method path query headers body")


def variables(endpoint):
    return {
        "STORAGE_EMULATOR_HOST": endpoint,
        "FSSPEC_GS_TOKEN": "anon",
        # Without these, the client would ask the machine's metadata server.
        "NO_GCE_CHECK": "true",
        "GCSFS_NO_TELEMETRY": "true",
        "no_proxy": "*",
    }


class Refusal(Exception):
    def __init__(self, status):
        self.status = status


class Store(contextlib.AbstractContextManager):
    """`before` and `after` see each request. They may raise a Refusal, or ConnectionError."""

    def __init__(self):
        self.name = f"bucket-{uuid.uuid4().hex}"
        self.url = f"gs://{self.name}"
        self.objects, self.uploads, self.requests = {}, {}, []
        self.allowed_prefix = ""
        self.before = self.after = lambda request: None
        self._numbers, self._lock = itertools.count(1), threading.Lock()
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.store = self
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()

    def put(self, name, content):
        now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds")
        self.objects[name] = Stored(content, next(self._numbers), now.replace("+00:00", "Z"))

    def answer(self, request):
        """Returns the status, the headers and the body."""
        with self._lock:
            self.requests.append(request)
            self.before(request)
            answer = self._route(request)
            self.after(request)
            return answer

    def _route(self, request):
        parts = map(urllib.parse.unquote, request.path.partition("/v1/b/")[2].split("/"))
        bucket, *rest = parts
        if bucket != self.name:
            raise Refusal(404)
        match request.method, rest:
            case _, ["o"] if "upload_id" in request.query:
                return self._continue_upload(request)
            case "POST", ["o"] if request.query["uploadType"] == "resumable":
                return self._begin_upload(request)
            case "POST", ["o"]:
                return self._upload_whole(request)
            case "GET", ["o"]:
                return 200, {}, self._list(request.query)
            case "GET", ["o", name] if request.query.get("alt") == "media":
                return self._download(self._get(name).content, request.headers.get("Range"))
            case "GET", ["o", name]:
                return 200, {}, self._describe(name)
            case "DELETE", ["o", name]:
                self._get(name)
                del self.objects[name]
                return 204, {}, b""
            case "POST", ["o", name, "rewriteTo", "b", _, "o", target]:
                self._write(target, self._get(name).content, request.query)
                return 200, {}, {"done": True, "resource": self._describe(target)}
        raise Refusal(403)

    def _check_rights(self, name):
        if not name.startswith(self.allowed_prefix):
            raise Refusal(403)

    def _get(self, name):
        self._check_rights(name)
        if name not in self.objects:
            raise Refusal(404)
        return self.objects[name]

    def _describe(self, name):
        content, generation, updated = self._get(name)
        fields = {"size": str(len(content)), "generation": str(generation), "updated": updated}
        return {"kind": "storage#object", "bucket": self.name, "name": name, **fields}

    def _download(self, content, byte_range):
        if byte_range is None:
            return 200, {}, content
        first, last = map(int, re.findall(r"\d+", byte_range))
        return 206, {}, content[first : last + 1]

    def _list(self, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        self._check_rights(prefix)
        found = set()
        for name in self.objects:
            if name.startswith(prefix):
                end = name.find(delimiter, len(prefix)) if delimiter else -1
                found.add(name if end < 0 else name[: end + 1])
        left = sorted(name for name in found if name > query.get("pageToken", ""))
        names = left[: min(PAGE_SIZE, int(query.get("maxResults", PAGE_SIZE)))]
        return {
            "kind": "storage#objects",
            "items": [self._describe(name) for name in names if name in self.objects],
            "prefixes": [name for name in names if name not in self.objects],
            **({"nextPageToken": names[-1]} if names != left else {}),
        }

    def _write(self, name, content, query):
        self._check_rights(name)
        if query.get("ifGenerationMatch") == "0" and name in self.objects:
            raise Refusal(412)
        self.put(name, content)

    def _upload_whole(self, request):
        boundary = re.search('boundary="(.*)"', request.headers["Content-Type"])[1].encode()
        parts = (b"\n" + request.body).split(b"\n--" + boundary)[1:3]
        metadata, content = (part.partition(b"\n\n")[2] for part in parts)
        name = json.loads(metadata)["name"]
        self._write(name, content, request.query)
        return 200, {}, self._describe(name)

    def _begin_upload(self, request):
        name, upload_id = json.loads(request.body)["name"], str(next(self._numbers))
        self._check_rights(name)
        self.uploads[upload_id] = name, request.query, bytearray()
        location = f"{self.endpoint}{request.path}?uploadType=resumable&upload_id={upload_id}"
        return 200, {"Location": location}, b""

    def _continue_upload(self, request):
        upload_id = request.query["upload_id"]
        if upload_id not in self.uploads:
            raise Refusal(404)
        if request.method == "DELETE":
            del self.uploads[upload_id]
            return 499, {}, b""
        name, query, content = self.uploads[upload_id]
        content += request.body
        if len(content) < int(request.headers["Content-Range"].rpartition("/")[2]):
            return 308, {"Range": f"bytes=0-{len(content) - 1}"}, b""
        del self.uploads[upload_id]
        self._write(name, bytes(content), query)
        return 200, {}, self._describe(name)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        url = urllib.parse.urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query = dict(urllib.parse.parse_qsl(url.query))
        request = Request(self.command, url.path, query, self.headers, body)
        try:
            status, headers, body = self.server.store.answer(request)
        except Refusal as refusal:
            status, headers = refusal.status, {}
            body = {"error": {"code": status, "message": http.HTTPStatus(status).phrase}}
        except ConnectionError:
            self.close_connection = True
            return
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.suppress(ConnectionError):  # gcsfs cancels requests that it has raced.
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST = do_DELETE = respond

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass
