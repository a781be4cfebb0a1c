"""An OpenAI-compatible judge on loopback."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def verdict(spans):
    return f"Let me check.\n```json\n{json.dumps({'unsupported': spans})}\n```"


def no_digits(material):
    return verdict([c for c in material["response"] if c in "0123456789"][:1])


def no_long_documents(material):
    """A rule that even a random model's attention gives away, and that the response has a part in."""
    wrong = len(material["document"]) > 100 or "7" in material["response"]
    return verdict([material["response"]] * wrong)


class JudgeServer(ThreadingHTTPServer):
    """`decide` gives a verdict's text, or a status to fail with."""

    request_queue_size = 64

    def __init__(self, decide=no_long_documents):
        super().__init__(("127.0.0.1", 0), Handler)
        self.decide, self.asked, self.keys = decide, [], set()
        self.lock, self.running, self.most_running = threading.Lock(), 0, 0
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        self.reply(200 if self.path == "/v1/models" else 404, {"data": [{"id": "strict"}]})

    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        if (self.path, body["model"]) != ("/v1/chat/completions", "strict"):
            return self.reply(404, {})
        material = json.loads(body["messages"][-1]["content"])
        with server.lock:
            server.asked.append(material)
            server.keys.add(self.headers["Authorization"])
            server.running += 1
            server.most_running = max(server.most_running, server.running)
            result = server.decide(material)
        time.sleep(0.002)
        with server.lock:
            server.running -= 1
        if isinstance(result, int):
            return self.reply(result, {"error": {"message": "not now"}})
        return self.reply(200, {"choices": [{"message": {"content": result}}]})
