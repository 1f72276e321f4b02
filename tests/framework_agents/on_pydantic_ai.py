"""The notebot on pydantic-ai. An argument is the version of its spans' format."""

import sys

from notebot import MODEL, TOOLS, exporting, work
from pydantic_ai import Agent, InstrumentationSettings
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

provider = exporting()
settings = {"version": int(sys.argv[1])} if sys.argv[1:] else {}
Agent.instrument_all(InstrumentationSettings(**settings))


def agent(system, request):
    model = OpenAIChatModel("scripted", provider=OpenAIProvider(**MODEL))
    Agent(model, name="notebot", instructions=system, tools=TOOLS).run_sync(request)


work(agent, provider.force_flush)
