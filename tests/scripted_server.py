"""A server in a thread whose every answer a test can set. Unlike paced_server.py, it keeps no exact time."""

import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Scripted:
    def __init__(self):
        self.model = {"id": "served", "object": "model"}
        self.version = None
        self.refusal = lambda headers, path: None  # the text of an error, for a request that is to fail
        self.salt_refusal = None  # its answer to an empty cache_salt
        self.bodies = []
        self.body_ends_after_s = 0.0
        self.peers = []  # the client's port, for each completion
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (Handler,), {"script": self}))
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.overrides = "backend=openai", f"backend.base_url={self.url}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    script: Scripted

    def log_message(self, *_):
        pass

    def reply(self, status, payload):
        body = json.dumps(payload).encode()
        self.wfile.write(b"HTTP/1.1 %d Status\r\ncontent-length: %d\r\n\r\n%b" % (status, len(body), body))

    def do_GET(self):
        if self.path.startswith("/v1/models"):
            self.reply(200, {"data": [self.script.model]})
        elif self.path.startswith("/version") and self.script.version:
            self.reply(200, {"version": self.script.version})
        else:
            self.reply(404, {})

    def do_POST(self):
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.script.bodies.append(body)
        if body.get("cache_salt") == "" and self.script.salt_refusal:
            return self.reply(400, {"error": {"message": self.script.salt_refusal}})
        self.script.peers.append(self.client_address[1])
        if text := self.script.refusal(self.headers, self.path):
            return self.reply(500, {"error": {"message": text}})
        self.wfile.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
        for left in reversed(range(body["max_tokens"])):
            time.sleep(0.001)
            choice = {"text": " a", "token_ids": [5], "finish_reason": None if left else "length"}
            self.event(json.dumps({"choices": [choice]}))
        self.event("[DONE]")
        time.sleep(self.script.body_ends_after_s)
        self.wfile.write(b"0\r\n\r\n")

    def event(self, text):
        data = f"data: {text}\n\n".encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
