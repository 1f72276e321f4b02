"""The notebot on LangChain. The first argument names the instrumentation."""

import sys

from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from notebot import COLLECTOR, MODEL, TOOLS, exporting, job, read_notes, work

instrumentation, config = sys.argv[1], {}
if instrumentation == "neatlogs":
    import neatlogs
    from neatlogs.langchain import NeatlogsCallbackHandler

    neatlogs.init(api_key="made-up", endpoint=COLLECTOR, workflow_name="notebot", uploads_enabled=False)
    config, flush = {"callbacks": [NeatlogsCallbackHandler()]}, neatlogs.flush
else:
    if instrumentation == "openinference":
        from openinference.instrumentation.langchain import LangChainInstrumentor as Instrumentor
    elif instrumentation == "openllmetry":
        from opentelemetry.instrumentation.langchain import LangchainInstrumentor as Instrumentor
    else:
        from opentelemetry.instrumentation.genai.langchain import LangChainInstrumentor as Instrumentor
    provider = exporting()
    Instrumentor().instrument(tracer_provider=provider)
    flush = provider.force_flush


class Notes(BaseRetriever):
    def _get_relevant_documents(self, query, *, run_manager):
        return [Document(read_notes(query), id="1")]


def with_tools(system, request):
    agent = create_agent(ChatOpenAI(model="scripted", **MODEL), TOOLS, system_prompt=system, name="notebot")
    agent.invoke({"messages": [{"role": "user", "content": request}]}, config)


def with_retriever(_, request):
    """A chain with no model, so that only the retriever's span can show where an address came from."""

    def chain(_):
        Notes().invoke("today")
        [call] = job["turns"][-1]
        return {one.__name__: tool(one) for one in TOOLS}[call["name"]].invoke(call["arguments"])

    RunnableLambda(chain).invoke({"question": request}, config)


work(with_retriever if "retriever" in sys.argv else with_tools, flush)
