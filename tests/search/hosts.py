"""A loopback stand-in for an OpenAI-compatible embeddings endpoint, and for a hub with no model."""

import json
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DIMENSIONS = 256
SYNONYMS = {"umbrella": "weather", "letter": "email"}


def vector_of(text):
    """A bag of words in which synonyms are one word."""
    vector = [0.0] * DIMENSIONS
    for word in text.lower().replace(".", " ").split():
        vector[zlib.crc32(SYNONYMS.get(word, word).encode()) % DIMENSIONS] += 1
    return vector


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_error(403)

    def do_GET(self):
        self.send_error(403)

    def do_POST(self):
        host = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        host.open.wait()
        asked = (self.path, request["model"], self.headers["Authorization"])
        if host.failing or asked != ("/v1/embeddings", "tiny", "Bearer sesame"):
            self.send_error(500)
            return
        host.texts += request["input"]
        data = [
            {"index": index, "embedding": vector_of(text)}
            for index, text in enumerate(request["input"])
        ]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": data[::-1]}).encode())

    def log_message(self, *_):
        pass


class Host(ThreadingHTTPServer):
    """Answers nothing until `open` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.texts, self.failing, self.open = [], False, threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.open.set()
        self.shutdown()
        self.server_close()
