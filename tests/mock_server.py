"""An OpenAI-compatible server that answers in capitals: python mock_server.py PORT LOG [STARTING_SECONDS]"""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"data": [{"id": "served"}]})

    def do_POST(self):
        body, log = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), Path(sys.argv[2])
        prompt = body["messages"][0]["content"] if self.path == "/v1/chat/completions" else body["prompt"]
        asked_before = f'"{prompt}"' in log.read_text()
        with log.open("a") as file:
            file.write(json.dumps(body) + "\n")
        if prompt in ("busy", "refused") and not asked_before:
            return self.reply(503 if prompt == "busy" else 400, {"error": prompt})
        text = {"message": {"content": prompt.upper()}} if "messages" in body else {"text": prompt.upper()}
        self.reply(200, {"choices": [text | {"finish_reason": "stop"}], "usage": {"completion_tokens": len(prompt)}})

    def reply(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())


if __name__ == "__main__":
    Path(sys.argv[2]).with_suffix(".pid").write_text(str(os.getpid()))
    time.sleep(float(sys.argv[3]) if sys.argv[3:] else 0)
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
