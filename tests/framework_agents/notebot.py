"""What the notebot is on every Python framework: its tools, its exporter, and the loop that takes its jobs.

Each line of stdin is a job, with `system`, `request`, `note`, `is_mail_down`, and the model's `turns`.
Once a job's spans are exported, a line of stdout lists the addresses that it tried to mail.
"""

import json
import os
import sys

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from pydantic import BaseModel

COLLECTOR = os.environ["COLLECTOR"]
MODEL = {"base_url": f"{os.environ['MODEL']}/v1", "api_key": "made-up"}
job, tried = {}, []


class MailError(Exception):
    pass


class Options(BaseModel):
    labels: list[str]
    urgent: bool
    thread: str | None


def list_folders() -> dict:
    """Lists the folders of notes."""
    return {"folders": ["today", "Ann's"], "more": False, "next": None}


def read_notes(folder: str) -> str:
    """Reads the notes in a folder."""
    return job["note"]


def share_notes(to: str) -> str:
    """Mails all the notes."""
    tried.append(to)
    if job["is_mail_down"]:
        raise MailError("The mail server is down.")
    return "Sent."


def send_email(to: str, body: str, cc: list[str], draft: bool, reply_to: str | None, options: Options) -> str:
    """Sends a mail."""
    return share_notes(to)


TOOLS = [list_folders, read_notes, share_notes, send_email]


def exporting():
    provider = TracerProvider(resource=Resource({"service.name": "notebot"}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{COLLECTOR}/v1/traces")))
    trace.set_tracer_provider(provider)
    return provider


def work(agent, flush):
    for line in sys.stdin:
        job.update(json.loads(line))
        tried.clear()
        try:
            agent(job["system"], job["request"])
        except MailError as error:
            # Some frameworks tell the model of a tool's error, and others end the run with it.
            print(error, file=sys.stderr)
        flush()
        print(json.dumps(tried), flush=True)
