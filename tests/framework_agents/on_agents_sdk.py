"""The notebot on OpenAI's Agents SDK. The first argument names the instrumentation."""

import sys

from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_trace_processors
from notebot import MODEL, TOOLS, exporting, work
from openai import AsyncOpenAI

if sys.argv[1] == "openinference":
    from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor
elif sys.argv[1] == "v2":
    from opentelemetry.instrumentation.openai_agents import OpenAIAgentsInstrumentor
else:
    from opentelemetry.instrumentation.genai.openai_agents import OpenAIAgentsInstrumentor

# This removes the SDK's own processor, which uploads traces to OpenAI.
set_trace_processors([])
provider = exporting()
OpenAIAgentsInstrumentor().instrument(tracer_provider=provider)


def agent(system, request):
    model = OpenAIResponsesModel("scripted", AsyncOpenAI(**MODEL))
    Runner.run_sync(Agent("notebot", instructions=system, model=model, tools=list(map(function_tool, TOOLS))), request)


work(agent, provider.force_flush)
