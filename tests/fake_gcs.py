"""The part of Cloud Storage's JSON API that TensorStore uses, with one bucket, in memory."""

import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET = "stand-in"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        self.send_response(status)
        for name, value in {"content_length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def describe(self, name):
        generation, data = self.server.objects[name]
        return {"name": name, "generation": str(generation), "size": str(len(data))}

    def serve(self):
        url, objects = urlsplit(self.path), self.server.objects
        query, body = (
            dict(parse_qsl(url.query)),
            self.rfile.read(int(self.headers["content-length"] or 0)),
        )
        bucket, name = re.search("/b/([^/]+)/o/?(.*)", url.path).groups()
        name = query.get("name") or unquote(name)
        if bucket != BUCKET:
            return self.answer(403, {"error": {"message": "no access to this bucket"}})
        if self.command == "POST":
            objects[name] = next(self.server.generations), body
            return self.answer(200, self.describe(name))
        if not name:
            start, end = query.get("startOffset", ""), query.get("endOffset", "\U0010ffff")
            names = [n for n in sorted(objects) if start <= n < end]
            names = [n for n in names if n.startswith(query.get("prefix", ""))]
            return self.answer(200, {"items": [self.describe(n) for n in names]})
        if name not in objects:
            return self.answer(404)
        if self.command == "DELETE":
            del objects[name]
            return self.answer(204)
        if query.get("alt") != "media":
            return self.answer(200, self.describe(name))
        generation, data = objects[name]
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["range"] or ""):
            first, last = int(asked[1]), min(int(asked[2] or len(data)), len(data) - 1)
            if first > last:
                return self.answer(416)
            span = f"bytes {first}-{last}/{len(data)}"
            part = data[first : last + 1]
            return self.answer(206, part, x_goog_generation=generation, content_range=span)
        return self.answer(200, data, x_goog_generation=generation)

    do_GET = do_POST = do_DELETE = serve


class FakeGcs(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.generations = {}, itertools.count(1)
        self.env = {
            "TENSORSTORE_GCS_HTTP_URL": f"http://127.0.0.1:{self.server_port}",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "stand-in",
        }
        threading.Thread(target=self.serve_forever, daemon=True).start()
