"""A server whose outputs a test chooses. It streams a word a chunk, embeds, and keeps each request's body."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def echo(body):
    return f"you said {body.get('prompt') or body['messages'][-1]['content']}"


def words(prompt):
    return len(prompt.split() if isinstance(prompt, str) else prompt)


class Answering:
    """`answer` gives a text, a list of chat deltas, or None to fail. `count` gives an embedding's usage."""

    def __init__(
        self, model, answer=echo, owner="vllm", embed_s=0.0, takes_ids=True, embedding=(0.5, 0.25), count=words
    ):
        self.bodies = bodies = []

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def log_message(self, *_):
                pass

            def send(self, status, text):
                self.send_response(status)
                self.send_header("content-length", len(text.encode()))
                self.end_headers()
                self.wfile.write(text.encode())

            def do_GET(self):
                listing = {"data": [{"id": str(model), "owned_by": owner}]}
                self.send(200 if self.path.endswith("/models") else 404, json.dumps(listing))

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["content-length"])))
                bodies.append(body)
                if self.path == "/v1/embeddings":
                    return self.embed(body["input"])
                if (said := answer(body)) is None:
                    return self.send(500, '{"error": "planted"}')
                if isinstance(said, str):
                    first, *words = said.split(" ")
                    said = [{"content": word} for word in (first, *(f" {word}" for word in words))]
                chunks = [{"delta": delta} if "messages" in body else {"text": delta["content"]} for delta in said]
                events = [{"choices": [chunk]} for chunk in (*chunks, {"finish_reason": "stop"})]
                events.append({"choices": [], "usage": {"completion_tokens": len(said)}})
                self.send(200, "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n")

            def embed(self, prompt):
                if not (takes_ids or isinstance(prompt, str)):
                    return self.send(400, '{"error": "input must be text"}')
                time.sleep(embed_s)
                tokens = count(prompt)
                self.send(200, json.dumps({"data": [{"embedding": embedding}], "usage": {"prompt_tokens": tokens}}))

        class Server(ThreadingHTTPServer):
            request_queue_size = 512

            def handle_error(self, *_):
                """A client that cancels a request resets its connection."""

        self._server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.overrides = "backend=openai", f"backend.base_url={self.url}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()
