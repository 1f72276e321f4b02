"""The notebot on OpenTelemetry's own helpers for GenAI spans. It gets its notes by retrieval."""

from notebot import TOOLS, exporting, job, read_notes, work
from opentelemetry.util.genai.handler import TelemetryHandler
from opentelemetry.util.genai.types import InputMessage, TextPart

provider = exporting()
handler = TelemetryHandler(tracer_provider=provider)


def agent(system, request):
    with handler.invoke_local_agent(agent_name="notebot") as run:
        run.system_instruction = [TextPart(content=system)]
        run.input_messages = [InputMessage(role="user", parts=[TextPart(content=request)])]
        with handler.retrieval(data_source_id="notes") as retrieval:
            retrieval.query_text = "today"
            retrieval.documents = [{"id": "1", "score": 1.0, "content": read_notes("today")}]
        [call] = job["turns"][-1]
        with handler.tool(call["name"]) as span:
            span.arguments = call["arguments"]
            span.tool_result = {one.__name__: one for one in TOOLS}[call["name"]](**call["arguments"])


work(agent, provider.force_flush)
