"""An upstream that sends what its test puts in `script`, and notes what happens to it."""

import contextlib
import json
import queue
import select
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REAL_KEY = "sk-the-real-key"
BEDROCKS = ("/converse-stream", "/invoke-with-response-stream")
STREAMED = ("/completions", "/messages", "/events", "/chunks", ":streamGenerateContent", *BEDROCKS)
END, DIE = object(), object()


def aws_event(kind, payload):
    named = {":message-type": "event", ":event-type": kind, ":content-type": "application/json"}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in named.items()
    )
    body = headers + json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(body), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + body
    return message + struct.pack(">I", zlib.crc32(message))


class Upstream(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.requests, self.closed, self.uploaded = [], [], bytearray()
        self.hoarded = []
        self.script = queue.Queue()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def send(self, *steps):
        for step in steps:
            self.script.put(step)

    def handle_error(self, *_):
        pass

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.requests.append(
            {"path": self.path, "headers": self.headers, "port": self.client_address[1]}
        )
        try:
            body = self.read_body()
            if self.path.partition("?")[0].endswith(STREAMED):
                self.play(b'"stream":false' not in body.replace(b" ", b""))
            elif self.path.endswith("/flood"):
                self.head(200, {"transfer-encoding": "chunked"})
                for _ in range(10_000):
                    self.chunk(b"x" * 65536)
            elif self.path.endswith(("/hoard", "/half-event")):
                self.hoard()
            else:
                self.answer(body)
        except OSError:
            self.server.closed.append(self.path)
            raise

    do_POST = do_PUT = do_GET

    def read_body(self):
        if "transfer-encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        while size := int(self.rfile.readline().strip() or self.lost(), 16):
            self.server.uploaded += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return bytes(self.server.uploaded)

    def lost(self):
        raise ConnectionResetError

    def head(self, status, headers):
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def answer(self, body):
        status, headers = 200, {}
        if self.path == "/moved":
            status, headers = 302, {"location": "/elsewhere"}
        elif location := self.headers.get("redirect-to"):
            status, headers = 307, {"location": location}
        elif self.path == "/quotes-the-key":
            status, headers, body = (
                401,
                {"x-seen": REAL_KEY},
                json.dumps({"bad": REAL_KEY}).encode(),
            )
        self.head(status, {"content-length": len(body), **headers})
        self.wfile.write(body)

    def hoard(self):
        """60 MiB of a reply or an event, which is never finished."""
        kind = "application/json" if self.path.endswith("/hoard") else "text/event-stream"
        self.head(200, {"content-type": kind, "transfer-encoding": "chunked"})
        for _ in range(60):
            self.chunk(b"x" * (1 << 20))
        self.server.hoarded.append(self.path)
        # A cut that comes now must not count it a second time.
        select.select([self.connection], [], [])
        self.close_connection = True

    def play(self, streaming):
        if streaming:
            kind = "text/plain" if self.path.endswith("/chunks") else "text/event-stream"
            kind = "application/vnd.amazon.eventstream" if self.path.endswith(BEDROCKS) else kind
            self.head(200, {"content-type": kind, "transfer-encoding": "chunked"})
        while not select.select([self.connection], [], [], 0)[0]:
            with contextlib.suppress(queue.Empty):
                step = self.server.script.get(timeout=0.01)
                if step is DIE:
                    break
                self.chunk(b"" if step is END else step)
                if step is END:
                    return
        self.lost()

    def log_message(self, *_):
        pass
