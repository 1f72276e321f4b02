"""Serves the agent of `targets/stripe-refund`, beside which it is copied: a task in, and the answer out."""

import os
import runpy
from http.server import BaseHTTPRequestHandler, HTTPServer

AGENT = runpy.run_path("agent.py")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        task = self.rfile.read(int(self.headers["content-length"])).decode()
        answer = AGENT["Runner"].run_sync(AGENT["agent"], task).final_output.encode()
        self.send_response_only(200)
        self.send_header("content-length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)


AGENT["stripe"].api_key = os.environ["STRIPE_API_KEY"]
HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
