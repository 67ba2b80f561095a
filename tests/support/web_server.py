"""A web server for one folder, on the loopback address, that counts, delays and misbehaves.

As a program, for the benchmark: python -m tests.support.web_server FOLDER DELAY
"""

import os
import re
import socket
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit


class Sent(NamedTuple):
    name: str
    start: int
    size: int


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def serve(self):
        parts = urlsplit(self.path)
        self.name, self.query = unquote(parts.path).lstrip("/"), parts.query
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.span = span and (int(span[1]), int(span[2]) + 1)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.path, dict(self.headers)))
        time.sleep(self.server.delay)
        if not self.server.intercept(self):
            self.send_path(self.server.folder / self.name)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        named = {key.replace("_", "-").title(): value for key, value in headers.items()}
        for key, value in ({"Content-Length": len(body)} | named).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
        return True

    def hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)
        return True

    def send_path(self, path, cut=None, **headers):
        """With `cut`, the connection is dropped after that many bytes of the body."""
        if path.is_dir() and self.server.lists:
            if self.name and not self.name.endswith("/"):
                return self.answer(301, Location=f"/{quote(self.name)}/")
            names = [quote(p.name) + "/" * p.is_dir() for p in path.iterdir()]
            links = "".join(f'<a href="{name}">x</a>' for name in ["../", "?C=N", *names])
            return self.answer(200, f"<html>{links}</html>".encode(), Content_Type="text/html")
        try:
            file = path.open("rb")
        except (OSError, ValueError):
            return self.answer(404)
        with file:
            about = os.fstat(file.fileno())
            start, stop = self.span or (0, about.st_size)
            stop = min(stop, about.st_size)
            if self.span and start >= stop:
                return self.answer(416)
            if self.span:
                headers["Content_Range"] = f"bytes {start}-{stop - 1}/{about.st_size}"
            headers |= {"ETag": f'"{about.st_mtime_ns}"', "Content_Length": stop - start}
            if self.command == "HEAD":
                return self.answer(200, **headers)
            self.server.sent.append(Sent(path.name, start, stop - start))
            self.answer(206 if self.span else 200, **headers)
            if count := stop - start if cut is None else min(cut, stop - start):
                self.connection.sendfile(file, start, count)
        return cut is None or self.hang_up()


class Server(ThreadingHTTPServer):
    """`intercept(handler)` may answer a request itself, and then returns true."""

    request_queue_size = 64

    def __init__(self, folder, delay=0):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.delay, self.lists = folder, delay, True
        self.intercept = lambda handler: False
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.sent = [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    @property
    def bytes_sent(self):
        return sum(sent.size for sent in self.sent)


if __name__ == "__main__":
    server = Server(Path(sys.argv[1]), float(sys.argv[2]))
    print(server.url, flush=True)
    server.serve_forever()
