"""The notebot on Google's ADK, with its own spans. An argument is the version of their format."""

import asyncio
import os
import sys

from google.adk.agents import Agent
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.adk.runners import InMemoryRunner
from google.genai.types import Content, Part
from notebot import TOOLS, exporting, job, work

if sys.argv[1:]:
    os.environ["ADK_TELEMETRY_SCHEMA_VERSION_OPT_IN"] = sys.argv[1]
provider = exporting()


class Scripted(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        turn = sum(content.role == "model" for content in llm_request.contents)
        calls = [*job["turns"], []][turn]
        parts = [Part.from_function_call(name=call["name"], args=call["arguments"]) for call in calls]
        yield LlmResponse(content=Content(role="model", parts=parts or [Part(text="Done.")]))


async def agent(system, request):
    runner = InMemoryRunner(Agent(name="notebot", model=Scripted(model="scripted"), instruction=system, tools=TOOLS))
    session = await runner.session_service.create_session(app_name=runner.app_name, user_id="ann")
    message = Content(role="user", parts=[Part(text=request)])
    async for _ in runner.run_async(user_id="ann", session_id=session.id, new_message=message):
        pass


work(lambda system, request: asyncio.run(agent(system, request)), provider.force_flush)
