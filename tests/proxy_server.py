"""An HTTP proxy on loopback, which keeps every byte that its clients send. Whatever the host, it goes to 127.0.0.1."""

import contextlib
import socket
import socketserver
import threading
import time
from base64 import b64encode
from urllib.parse import urlsplit


def relay(read, target, seen):
    with contextlib.suppress(OSError):
        while data := read(1 << 16):
            seen += data
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


class Proxy:
    """It wants `login`, if given, and takes `tunnel_s` to open a tunnel. `heads` has each method and target."""

    def __init__(self, login=None, tunnel_s=0.0):
        self.seen, self.heads = seen, heads = bytearray(), []
        wanted = login and f"Basic {b64encode(login.encode()).decode()}"

        class Handler(socketserver.StreamRequestHandler):
            disable_nagle_algorithm = True
            upstream = None

            def handle(self):
                while line := self.rfile.readline():
                    method, target, _ = line.decode().split()
                    lines = list(iter(lambda: self.rfile.readline().strip(), b""))
                    seen.extend(line + b"\n".join(lines))
                    heads.append((method, target))
                    headers = dict(each.decode().split(": ", 1) for each in lines)
                    body = self.rfile.read(int(headers.get("content-length", 0)))
                    given = headers.pop("proxy-authorization", None)
                    if given != wanted:
                        return self.refuse(407, f"wrong login: {given}")
                    url = urlsplit(f"//{target}" if method == "CONNECT" else target)
                    if not self.reach(url.port):
                        return self.refuse(502, "no server there")
                    if method == "CONNECT":
                        time.sleep(tunnel_s)
                        self.wfile.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
                        return relay(self.rfile.read1, self.upstream, seen)
                    fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
                    self.upstream.sendall(f"{method} {url.path} HTTP/1.1\r\n{fields}\r\n".encode() + body)

            def reach(self, port):
                if not self.upstream:
                    with contextlib.suppress(OSError):
                        self.upstream = socket.create_connection(("127.0.0.1", port))
                        self.upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        back = self.upstream.recv, self.connection, bytearray()
                        threading.Thread(target=relay, args=back, daemon=True).start()
                return self.upstream

            def refuse(self, status, text):
                self.wfile.write(f"HTTP/1.1 {status} No\r\ncontent-length: {len(text)}\r\n\r\n{text}".encode())

            def finish(self):
                if self.upstream:
                    with contextlib.suppress(OSError), self.upstream:
                        self.upstream.shutdown(socket.SHUT_RDWR)
                super().finish()

        class Server(socketserver.ThreadingTCPServer):
            daemon_threads = True
            request_queue_size = 128

            def handle_error(self, *_):
                """A client that ends resets its connections."""

        self._server = Server(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self._server.server_address[1]}"
        self.url = f"http://{self.address}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()
