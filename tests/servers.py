"""A web server on loopback whose abilities and failures a test can choose."""

import http.server
import io
import os
import re
import threading
from contextlib import contextmanager
from functools import partial


class _Handler(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        site = self.server
        site.requests.append((self.command, self.path))
        if status := site.refusal(self):
            return self.send_error(status)
        path = self.translate_path(self.path)
        if not os.path.isfile(path):
            return super().send_head()
        status = os.stat(path)
        asked = site.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, stop = (int(asked[1]), int(asked[2]) + 1) if asked else (0, status.st_size)
        with open(path, "rb") as file:
            file.seek(start)
            data = file.read(stop - start if self.command == "GET" else 0)
        self.send_response(206 if asked else 200)
        if asked:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{status.st_size}")
        self.send_header("Content-Length", str(min(stop, status.st_size) - start))
        if site.version == "ETag":
            self.send_header("ETag", f'"{status.st_mtime_ns}"')
        elif site.version == "Last-Modified":
            self.send_header("Last-Modified", self.date_time_string(status.st_mtime))
        self.end_headers()
        if site.cuts and start:
            site.cuts, data = site.cuts - 1, data[: len(data) // 2]
        site.sent.append(len(data))
        return io.BytesIO(data)

    def log_message(self, *_):
        pass


class _Site(http.server.ThreadingHTTPServer):
    request_queue_size = 128
    ranges, version = True, "ETag"
    cuts = 0  # So many answers from the middle of a file break off.

    def refusal(self, request):
        """The status with which to refuse a request, if any."""

    def handle_error(self, *_):
        pass  # A reader may hang up early.


@contextmanager
def serving(folder):
    with _Site(("127.0.0.1", 0), partial(_Handler, directory=folder)) as site:
        site.url, site.requests, site.sent = f"http://127.0.0.1:{site.server_port}", [], []
        threading.Thread(target=site.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield site
        finally:
            site.shutdown()
