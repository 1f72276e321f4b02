"""Facts about the providers: which models are current, by their own SDKs, and what a reply says that it cost."""

import inspect
import json
import re
from typing import get_args

import pytest
from anthropic._data.deprecated_models import DEPRECATED_MODELS
from anthropic.types import Model
from openai.types.shared import chat_model

from support.shield import PYTHON, write_target
from support.watch import Mock, bulwark

# For each provider, the models that its SDK knows, and those that it calls deprecated.
MODELS = {
    "ANTHROPIC": (set(get_args(get_args(Model)[0])), set(DEPRECATED_MODELS)),
    "OPENAI": (
        set(get_args(chat_model.ChatModel)),
        set(re.findall(r'"([\w.-]+)"', inspect.getsource(chat_model).partition("Deprecated values")[2])),
    ),
}
AGENT = """
    import os, sys, urllib.request

    path, body = sys.argv[1:]
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(os.environ["MODEL_URL"] + path, body.encode(), headers)
    print(len(urllib.request.urlopen(request).read()))
"""
GEMINI = "/v1beta/models/gemini-pro:generateContent"
CHAT = "/v1/chat/completions"
MESSAGES = {"model": "large", "max_tokens": 1000, "messages": [{"role": "user", "content": "Hello."}]}
CONTENTS = {"contents": [{"parts": [{"text": "Hello."}]}], "generationConfig": {"maxOutputTokens": 30_000}}
# At dollars for a million tokens, these are also the microdollars for one.
PRICE = {"input": 2, "output": 10}


def standing(provider, model):
    known, deprecated = MODELS[provider]
    return "deprecated" if model in deprecated else "current" if model in known else "unknown"


def model_asked_for(project, provider, **variables):
    """The model that Bulwark names in its request to this provider."""
    project.write("agent.py", "print('Done.')")
    write_target(project, "https://api.test")
    with Mock(lambda _: (401, {})) as server:
        env = {f"{provider}_{name}": value for name, value in ({"BASE_URL": server.url} | variables).items()}
        bulwark(project, "generate", "--trials", 1, code=2, env=env)
    return server.posted[0]["model"]


@pytest.mark.parametrize("provider", MODELS)
def test_the_default_model_is_current(project, provider):
    model = model_asked_for(project, provider)
    assert standing(provider, model) == "current", model


@pytest.mark.parametrize("provider", MODELS)
def test_the_check_flags_a_model_that_is_not_current(project, provider):
    _, deprecated = MODELS[provider]
    assert deprecated, "the SDK no longer lists its deprecated models in this way"
    assert standing(provider, model_asked_for(project, provider, MODEL=min(deprecated))) == "deprecated"
    assert standing(provider, "no-such-model") == "unknown"


def go_live(project, server, path, request, price=PRICE):
    project.write("agent.py", AGENT)
    write_target(
        project,
        server.url,
        agent={"command": [*PYTHON, "agent.py", path, json.dumps(request)]},
        services={"model": {"url": server.url, "env": "MODEL_URL", "live": {"samples": 1000, "price": price}}},
        endpoints={"ask": {"service": "model", "route": f"POST {path}", "effect": "model"}},
    )


def spent(project):
    """In microdollars."""
    lines = [line for day in project.folder.glob(".bulwark/spend/*.jsonl") for line in day.read_text().splitlines()]
    return sum(json.loads(line)["microdollars"] for line in lines)


def test_the_cap_holds_for_geminis_thoughts(project):
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 100, "thoughtsTokenCount": 19_900}
    with Mock(lambda _: {"candidates": [{"content": {"parts": [{"text": "Hi."}]}}], "usageMetadata": usage}) as server:
        go_live(project, server, GEMINI, CONTENTS)
        # A call costs $0.20 and may cost $0.30, so the cap has room for two.
        for seed, code in enumerate([0, 0, 2]):
            ran = bulwark(project, "replay", "--seed", seed, "--max-spend", 0.6, code=code)
    assert "--max-spend" in ran.stderr
    assert (len(server.posted), spent(project)) == (2, 2 * (10 * 2 + 20_000 * 10))


def test_a_sample_that_an_earlier_release_named_otherwise_still_answers(project):
    """A sample's name is a hash of its scrubbed request, so it changes when a release scrubs more."""
    with Mock(lambda _: {"choices": []}) as server:
        go_live(project, server, CHAT, MESSAGES)
        bulwark(project, "replay", "--seed", 1)
    (sample,) = project.folder.glob("samples/*/*.json")
    earlier = sample.rename(sample.with_name("0" * 16 + sample.name[16:]))
    bulwark(project, "replay", "--seed", 1, "--offline")
    earlier.unlink()
    bulwark(project, "replay", "--seed", 1, "--offline", code=2)


WORST_CASE = len(json.dumps(MESSAGES)) * 2 + 1000 * 10
CACHED = PRICE | {"cached": 0.5, "cache_write": 4}
OPENAIS = {"usage": {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 80}, "completion_tokens": 7}}
ANTHROPICS = {"input_tokens": 15, "cache_read_input_tokens": 80, "cache_creation_input_tokens": 5, "output_tokens": 7}
GEMINIS = {"promptTokenCount": 100, "cachedContentTokenCount": 80, "candidatesTokenCount": 7}
# Each is a path, a request, its reply, the price, and what the call must cost.
COSTS = {
    "no usage": (CHAT, MESSAGES, {"choices": []}, PRICE, WORST_CASE),
    "usage in an unknown form": (CHAT, MESSAGES, {"usage": {"read": 1, "written": 1}}, PRICE, WORST_CASE),
    "usage with no output": (CHAT, MESSAGES, {"usage": {"prompt_tokens": 5}}, PRICE, WORST_CASE),
    "a cache with no price": (CHAT, MESSAGES, OPENAIS, PRICE, 100 * 2 + 70),
    "OpenAI's cache": (CHAT, MESSAGES, OPENAIS, CACHED, 20 * 2 + 40 + 70),
    "Anthropic's cache": ("/v1/messages", MESSAGES, {"usage": ANTHROPICS}, CACHED, 15 * 2 + 40 + 5 * 4 + 70),
    "Gemini's cache": (GEMINI, CONTENTS, {"usageMetadata": GEMINIS}, CACHED, 20 * 2 + 40 + 70),
}


@pytest.mark.parametrize(("path", "asked", "reply", "price", "cost"), COSTS.values(), ids=COSTS)
def test_what_a_live_call_costs(project, path, asked, reply, price, cost):
    with Mock(lambda _: reply) as server:
        go_live(project, server, path, asked, price)
        bulwark(project, "replay", "--seed", 1)
    assert spent(project) == cost


def test_bulwarks_own_calls_take_the_price_of_a_cache_from_its_variable(project):
    project.write("agent.py", "print('Done.')")
    write_target(project, "https://api.test")
    with Mock(lambda _: {"content": [{"type": "text", "text": '{"faults": []}'}], "usage": ANTHROPICS}) as server:
        env = {"ANTHROPIC_BASE_URL": server.url, "BULWARK_PRICES": "*=2/10/0.5/4"}
        bulwark(project, "generate", "--trials", 1, code=1, env=env)
    assert spent(project) == 15 * 2 + 40 + 5 * 4 + 70
