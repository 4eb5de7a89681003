"""Small servers on loopback, each for the length of a `with`."""

import json
import struct
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import BaseRequestHandler, UDPServer


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    with server:
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def site(pages, tls=None):
    """Answers each path with its JSON, whatever the method."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            body = json.dumps(pages.get(self.path)).encode()
            self.send_response(200 if self.path in pages else 404)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    return serving(server)


def name_server(*names):
    """These names are 127.0.0.1, and no other exists."""
    known = [b"".join(bytes([len(it)]) + it.encode() for it in name.split(".")) for name in names]

    class Handler(BaseRequestHandler):
        def handle(self):
            query, channel = self.request
            end = query.index(0, 12)
            question, exists = query[12 : end + 5], query[12:end] in known
            has_answer = exists and question.endswith(b"\0\1\0\1")
            head = struct.pack("!5H", 0x8180 if exists else 0x8183, 1, has_answer, 0, 0)
            answer = struct.pack("!3HIH4B", 0xC00C, 1, 1, 0, 4, 127, 0, 0, 1) * has_answer
            channel.sendto(query[:2] + head + question + answer, self.client_address)

    return serving(UDPServer(("127.0.0.1", 53), Handler))
