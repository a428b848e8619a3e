"""A reverse proxy on loopback that serves a server under a sub-path, and fails when it is told to."""

import http.client
import json
import socket
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PREFIX = "/tools/sooner"


class Proxy(ThreadingHTTPServer):
    """Each function in `faults` answers one POST in the server's place. It is given the `Relay`."""

    def __init__(self, upstream, port=0):
        super().__init__(("127.0.0.1", port), Relay)
        self.upstream, self.faults, self.posts, self.strays = upstream, [], [], []
        self.url = f"http://127.0.0.1:{self.server_port}{PREFIX}/"
        self.key = None
        """If set, it is added to every request."""
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.released.set()
        self.shutdown()
        self.server_close()


class Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.close_connection = True
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.path.startswith(PREFIX):
            self.server.strays.append(self.path)
            return self.send_error(404)
        if self.body:
            self.server.posts.append(json.loads(self.body))
        with suppress(ConnectionError):
            (self.server.faults.pop(0) if self.body and self.server.faults else Relay.relay)(self)

    do_POST = do_GET

    def relay(self):
        headers = dict(self.headers) | ({"Authorization": f"Bearer {self.server.key}"} if self.server.key else {})
        with closing(http.client.HTTPConnection(*self.server.upstream, timeout=60)) as upstream:
            upstream.request(self.command, self.path.removeprefix(PREFIX) or "/", self.body or None, headers)
            response = upstream.getresponse()
            self.begin(response.status, {k: v for k, v in response.getheaders() if k.startswith("content-")})
            while part := response.read1():
                self.write(part)
        self.write(b"")

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in (headers | {"transfer-encoding": "chunked", "connection": "close"}).items():
            if name != "content-length":
                self.send_header(name, value)
        self.end_headers()

    def write(self, part):
        """An empty part ends the response properly."""
        self.wfile.write(b"%x\r\n%b\r\n" % (len(part), part))

    def hold(self):
        """Says nothing until it is released, and then drops the connection."""
        self.server.released.wait(60)
        self.connection.shutdown(socket.SHUT_RDWR)

    def log_message(self, *_):
        pass
