"""A trace, as Arize Phoenix receives it. PHOENIX names that program."""

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

from support.traces import (
    CAPTURE,
    FIX,
    Span,
    assert_is_the_fix,
    named,
    receipt,
)

pytestmark = pytest.mark.slow

# Phoenix's gRPC port listens on every interface, whatever PHOENIX_HOST says, and no setting turns it off alone.
WITHOUT_GRPC = """
import runpy, sys
from phoenix.server.grpc_server import GrpcServer

async def stay_off(self):
    pass

GrpcServer.__aenter__ = stay_off
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Phoenix:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{port}", folder / "log"
        env = {
            "HOME": str(folder),
            "PHOENIX_WORKING_DIR": str(folder),
            "PHOENIX_HOST": "127.0.0.1",
            "PHOENIX_PORT": str(port),
            "PHOENIX_TELEMETRY_ENABLED": "false",
            "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
            "PHOENIX_ALLOWED_SANDBOX_PROVIDERS": "NONE",
            "PHOENIX_DISABLE_AGENT_ASSISTANT": "true",
            "PHOENIX_ENABLE_MCP_SERVER": "false",
        }
        program = Path(os.environ["PHOENIX"])
        command = [program.with_name("python"), "-c", WITHOUT_GRPC, program, "serve", "--no-ui"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)

    def get(self, path, until=lambda _: True):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(1500):
            assert self.process.poll() is None, self.log.read_text()
            with contextlib.suppress(OSError), direct.open(self.url + path, timeout=60) as response:
                if until(document := json.load(response)):
                    return document
            time.sleep(0.2)
        pytest.fail(f"Phoenix never answered {path} in full\n{self.log.read_text()[-2000:]}")


@pytest.fixture(scope="module")
def phoenix(tmp_path_factory):
    server = Phoenix(tmp_path_factory.mktemp("phoenix"))
    yield server
    server.process.kill()
    server.process.wait()


def test_a_fix_run_arrives_in_phoenix(project, phoenix):
    phoenix.get("/readyz")
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": phoenix.url,
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "120000",
    }
    result = project.json(FIX, 0, env=env | CAPTURE)
    sent = receipt(project)
    assert len(sent["sent"]) == 1
    path = f"/v1/projects/default/spans?trace_id={sent['trace_id']}&limit=1000"
    rows = phoenix.get(path, until=lambda page: len(page["data"]) == sent["spans"])["data"]
    spans = [
        Span(
            it["context"]["trace_id"], it["context"]["span_id"], it["parent_id"] or "", it["name"], it["attributes"], {}
        )
        for it in rows
    ]
    assert_is_the_fix(spans, result)

    # Phoenix works these out from the GenAI attributes.
    kinds = {(row["name"].split()[0], row["span_kind"]) for row in rows}
    assert kinds >= {("invoke_agent", "AGENT"), ("chat", "LLM"), ("execute_tool", "TOOL")}
    assert all(span.attributes["llm.model_name"] for span in named(spans, "chat .+"))
    failed = {row["context"]["span_id"] for row in rows if row["status_code"] == "ERROR"}
    assert all((span.id in failed) != span.attributes["bulwark.passed"] for span in named(spans, "invoke_agent .+"))
