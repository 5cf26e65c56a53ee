"""Stand-ins for Google's and Azure's object stores, with as much as their real drivers need."""

import base64
import contextlib
import hashlib
import http.server
import itertools
import json
import re
import threading
import urllib.parse
from xml.sax.saxutils import escape

DATE = "Fri, 01 Jan 2027 00:00:00 GMT"


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    versions = itertools.count(1)

    def handle_any(self):
        url = urllib.parse.urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query = dict(urllib.parse.parse_qsl(url.query))
        status, content, headers = self.answer(urllib.parse.unquote(url.path), query, body)
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_any

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass

    def store(self, name, data):
        self.server.objects[name] = data, next(self.versions)

    def listing(self, query):
        """The names of the objects, and of the folders."""
        prefix = query.get("prefix", "")
        names = sorted(name for name in self.server.objects if name.startswith(prefix))
        inner = [name for name in names if "delimiter" in query and "/" in name[len(prefix) :]]
        folders = {name[: name.index("/", len(prefix)) + 1] for name in inner}
        return [name for name in names if name not in inner], sorted(folders)

    def ranged(self, data, wanted):
        first, last = map(int, re.findall(r"\d+", wanted))
        part = data[first : last + 1]
        return part, {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(data)}"}


class Google(Handler):
    def answer(self, path, query, body):
        objects, name = self.server.objects, path.partition("/o/")[2]
        if "upload" in query:
            return self.continue_upload(query["upload"], body)
        if path.startswith("/upload/"):
            upload = str(next(self.versions))
            self.server.pending[upload] = json.loads(body)["name"], bytearray(), query
            return 200, b"", {"Location": f"http://{self.headers['Host']}/?upload={upload}"}
        if not name:
            names, folders = self.listing(query)
            items = list(map(self.describe, names))
            return self.json(200, {"kind": "storage#objects", "items": items, "prefixes": folders})
        if name not in objects:
            return self.failure(404)
        if self.command == "DELETE":
            del objects[name]
            return 204, b"", {}
        if path.startswith("/download/"):
            return 206, *self.ranged(objects[name][0], self.headers["Range"])
        return self.json(200, self.describe(name))

    def continue_upload(self, upload, body):
        name, data, conditions = self.server.pending[upload]
        if self.command == "DELETE":
            del self.server.pending[upload]
            return 204, b"", {}
        data += body
        if self.headers["Content-Range"].endswith("/*"):
            return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
        if conditions.get("ifGenerationMatch") == "0" and name in self.server.objects:
            return self.failure(412)
        self.store(name, bytes(data))
        md5 = base64.b64encode(hashlib.md5(data).digest()).decode()
        return self.json(200, self.describe(name) | {"md5Hash": md5})

    def describe(self, name):
        data, version = self.server.objects[name]
        return {"name": name, "size": str(len(data)), "generation": str(version)}

    def failure(self, status):
        return self.json(status, {"error": {"code": status, "message": "refused"}})

    def json(self, status, value):
        return status, json.dumps(value).encode(), {"Content-Type": "application/json"}


class Azure(Handler):
    def answer(self, path, query, body):
        objects, name = self.server.objects, path.partition("/bucket/")[2]
        if query.get("comp") == "list":
            return 200, self.as_xml(*self.listing(query)), {"Content-Type": "application/xml"}
        if query.get("comp") == "block":
            self.server.pending[query["blockid"]] = body
            return 201, b"", {}
        if self.command == "PUT":
            if self.headers.get("If-None-Match") == "*" and name in objects:
                return 409, b"", {"x-ms-error-code": "BlobAlreadyExists"}
            blocks = re.findall("<Latest>(.*?)</Latest>", body.decode())
            self.store(name, b"".join(map(self.server.pending.pop, blocks)))
            return 201, b"", {}
        if name not in objects:
            return 404, b"", {"x-ms-error-code": "BlobNotFound"}
        if self.command == "DELETE":
            del objects[name]
            return 202, b"", {}
        data, version = objects[name]
        headers = {"ETag": f'"{version}"', "Last-Modified": DATE, "x-ms-blob-type": "BlockBlob"}
        if self.command == "HEAD":
            return 200, data, headers
        part, place = self.ranged(data, self.headers["x-ms-range"])
        return 206, part, headers | place

    def as_xml(self, names, folders):
        entries = [f"<BlobPrefix><Name>{escape(name)}</Name></BlobPrefix>" for name in folders]
        for name in names:
            data, version = self.server.objects[name]
            entries.append(
                f"<Blob><Name>{escape(name)}</Name><Properties><Etag>{version}</Etag>"
                f"<Content-Length>{len(data)}</Content-Length>"
                "<BlobType>BlockBlob</BlobType></Properties></Blob>"
            )
        return (
            '<EnumerationResults ServiceEndpoint="here" ContainerName="bucket">'
            f"<Blobs>{''.join(entries)}</Blobs></EnumerationResults>"
        ).encode()


@contextlib.contextmanager
def cloud(scheme):
    """Yields the storage options that reach a new, empty store with the bucket "bucket"."""
    handler = {"gcs": Google, "az": Azure}[scheme]
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.objects, server.pending = {}, {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        azure = f"AccountName=dummy;AccountKey=ZHVtbXk=;BlobEndpoint={url}/dummy"
        try:
            yield (
                {"token": "anon", "endpoint_url": url, "project": "dummy"}
                if scheme == "gcs"
                else {"connection_string": azure}
            )
        finally:
            server.shutdown()
