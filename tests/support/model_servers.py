"""Models on loopback: a scripted one, and a real one under llama.cpp.

LLAMA_SERVER names that program, and SMALL_MODEL a file from scripts/small-model.py.
"""

import contextlib
import json
import os
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

KEY = "plantedLlamaKey1"


def provider(name, url, **more):
    """The variables that make `url` Bulwark's only model, whatever the environment holds."""
    theirs = ("ANTHROPIC_", "OPENAI_", "ZG_ROUTER_", "BULWARK_MODEL", "BULWARK_PRICES")
    cleared = {variable: "" for variable in os.environ if variable.startswith(theirs)}
    own = {"BASE_URL": url + ("/v1" if name == "openai" else ""), "API_KEY": KEY, "MODEL": "small"}
    return cleared | {f"{name.upper()}_{suffix}": value for suffix, value in own.items()} | more


@contextlib.contextmanager
def scripted(*answers, with_instructions=False):
    """Yields its variables, and the prompts so far. An answer may be a function of its prompt; the last repeats."""
    prompts = []

    class Model(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            prompt = (str(request["system"]) if with_instructions else "") + request["messages"][-1]["content"]
            prompts.append(prompt)
            answer = answers[min(len(prompts), len(answers)) - 1]
            text = f"Try this.\n```json\n{json.dumps(answer(prompt) if callable(answer) else answer)}\n```"
            usage = {"input_tokens": 1000, "output_tokens": 100}
            body = json.dumps({"content": [{"type": "text", "text": text}], "usage": usage}).encode()
            self.send_response(200)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield provider("anthropic", f"http://127.0.0.1:{server.server_port}"), prompts
        finally:
            server.shutdown()


@contextlib.contextmanager
def llama(options="-c 2048 -t 1 --temp 1"):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --api-key {KEY} --alias small -np 1 --jinja {options}"
    command = [os.environ["LLAMA_SERVER"], "-m", os.environ["SMALL_MODEL"], *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(httpx.HTTPError):
                    httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).raise_for_status()
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            # It would put off a SIGTERM until it had finished a prompt.
            server.kill()
