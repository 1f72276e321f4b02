"""The effects that `record` and `init` give to calls. A call is a read only when that is certain."""

import json

import pytest

from support.http_services import Ledger, agent, answers, manifest, record, run, sender
from support.mcp_server import tool_server, tool_user
from support.project import Project
from support.shield import PYTHON

READ = "query Order { order(id: 1) { id } }"
WRITE = "mutation Refund { refund(id: 1) { id } }"


def graphql(query, name=None):
    return {"query": query} | ({"operationName": name} if name else {})


def rpc(method):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"id": "task"}}


def persisted(name):
    return {"operationName": name, "extensions": {"persistedQuery": {"version": 1, "sha256Hash": "ab" * 32}}}


CHAT = {"messages": [{"role": "user", "content": "Hello."}]}
CONTENTS = {"contents": [{"role": "user", "parts": [{"text": "Hello."}]}]}
VERTEX = "/v1/projects/shop/locations/global/publishers"
# Each is the path and the JSON of a POST, and its effect. Calls that share a path must not share a mistake.
POSTS = {
    "a query": ("/graphql", graphql(READ, "Order"), "read"),
    "a mutation": ("/graphql", graphql(WRITE, "Refund"), "write"),
    "a comment first": ("/comment/graphql", graphql(f"# query\n{WRITE}", "Refund"), "write"),
    "a fragment first": ("/fragment/graphql", graphql(f"fragment Id on Order {{ id }} {WRITE}", "Refund"), "write"),
    "a mark and commas first": ("/mark/graphql", graphql(f"\ufeff,, {WRITE}"), "write"),
    "a query after a comment": ("/remark/graphql", graphql(f"# mutation\n{READ}"), "read"),
    "a query with the word in a string": ("/string/graphql", graphql('{ find(text: "} mutation {") { id } }'), "read"),
    "a mutation at /query": ("/query", graphql("mutation { refund(id: 1) { id } }"), "write"),
    "a query at any path": ("/gateway", graphql(READ, "Order"), "read"),
    "the mutation of two operations": ("/both/graphql", graphql(f"{READ} {WRITE}", "Refund"), "write"),
    "the query of two operations": ("/both/graphql", graphql(f"{WRITE} {READ}", "Order"), "read"),
    "two operations and no name": ("/neither/graphql", graphql(f"{READ} {WRITE}"), "write"),
    # No endpoint can tell this batch from one with a mutation.
    "a batch of queries": ("/queries/graphql", [graphql(READ), graphql(READ)], "write"),
    "a batch with a mutation": ("/batch/graphql", [graphql(READ), graphql(WRITE)], "write"),
    "a persisted operation": ("/persisted/graphql", persisted("GetOrder"), "write"),
    "an unparsable operation": ("/broken/graphql", graphql("query Order { order(id: 1) { id }", "Order"), "write"),
    "A2A's message/send": ("/agent", rpc("message/send"), "write"),
    "A2A's tasks/cancel": ("/agent", rpc("tasks/cancel"), "write"),
    "a path that is named as a search": ("/search", {"text": "tea"}, "write"),
    "a method that is named as a read": ("/rpc", rpc("getNextNumber"), "write"),
    "Bedrock's stream": ("/model/amazon.nova-pro-v1%3A0/converse-stream", CHAT, "model"),
    "Claude on Vertex": (f"{VERTEX}/anthropic/models/claude-sonnet-4-5@20250929:rawPredict", CHAT, "model"),
    "Claude on Vertex, streamed": (f"{VERTEX}/anthropic/models/claude-haiku-4-5:streamRawPredict", CHAT, "model"),
    "Gemini on Vertex": (f"{VERTEX}/google/models/gemini-2.5-flash:generateContent", CONTENTS, "model"),
    "a survey's responses": ("/survey/responses", {"rating": 5}, "write"),
}


def holds(document, fields):
    if not isinstance(fields, dict):
        return document == fields
    given = document if isinstance(document, dict) else {}
    return all(name in given and holds(given[name], value) for name, value in fields.items())


def effect_of(project, method, path, document=None):
    """The effect of the endpoint that a request matches, in the order of docs/reference/manifest.md."""

    def matches(endpoint):
        own_method, route = endpoint["route"].split(" ")
        parts, given = route.split("/"), path.split("/")
        is_on_route = len(parts) <= len(given) and all(
            "{" in part or part == other for part, other in zip(parts[:0:-1], given[::-1], strict=False)
        )
        return own_method == method and is_on_route and holds(document, endpoint.get("body", {}))

    def rank(endpoint):
        return endpoint["route"].count("/"), -endpoint["route"].count("{"), len(json.dumps(endpoint.get("body", {})))

    return max(filter(matches, manifest(project)["endpoints"].values()), key=rank)["effect"]


def record_posts(project, posts):
    with Ledger() as service:
        service.behave = answers(200, {"data": {}})
        return record(project, sender(project, [{"url": service.url + path, "json": body} for path, body, *_ in posts]))


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("posts"))
    record_posts(project, POSTS.values())
    return project


@pytest.mark.parametrize(("path", "body", "effect"), POSTS.values(), ids=POSTS)
def test_the_effect_of_a_post(recorded, path, body, effect):
    assert effect_of(recorded, "POST", path, body) == effect


@pytest.mark.parametrize("name", [None, "Order"], ids=["no name", "one name"])
def test_a_mutation_does_not_hide_behind_a_query_that_came_first(project, name):
    query, mutation = (graphql(f"{kind} {name or ''} {{ order {{ id }} }}", name) for kind in ("query", "mutation"))
    record_posts(project, [("/graphql", query), ("/graphql", mutation)])
    assert effect_of(project, "POST", "/graphql", mutation) == "write"


@pytest.mark.parametrize(("case", "is_a_guess"), [("a path that is named as a search", True), ("a query", False)])
def test_record_says_when_it_guessed(project, case, is_a_guess):
    assert ("guessed" in record_posts(project, [POSTS[case]])) == is_a_guess


def test_boto3s_calls_to_bedrock_are_the_models(project):
    with Ledger() as service:
        record(project, agent(project, "aws", service.url, "ask_bedrock"))
    assert [effect_of(project, "POST", request.path) for request in service.received[:2]] == ["model"] * 2


def test_a_name_in_the_query_or_a_reply_that_is_no_models_makes_a_write(project):
    calls = {
        "/queue": ({"method": "GET"}, "?Action=SendMessage"),
        "/orders": ({"method": "GET"}, "?page=2"),
        "/ticket/responses": ({"json": {"model": "X5 dishwasher", "input": "We will refund it."}}, ""),
    }
    with Ledger() as service:
        requests = [call | {"url": service.url + path + query} for path, (call, query) in calls.items()]
        record(project, sender(project, requests))
    effects = [effect_of(project, call.get("method", "POST"), path) for path, (call, _) in calls.items()]
    assert effects == ["write", "read", "write"]


def openapi_post(name, *fields):
    schema = {"type": "object", "properties": {field: {"type": "string"} for field in fields}}
    reply = {"description": "Done.", "content": {"application/json": {"example": {"id": "a"}}}}
    body = {"content": {"application/json": {"schema": schema}}}
    return {"post": {"operationId": name, "requestBody": body, "responses": {"200": reply}}}


def test_the_effects_of_an_openapi_document(project):
    operations = {
        "/responses": (openapi_post("createResponse", "model", "input"), "model"),
        "/survey/responses": (openapi_post("answerSurvey", "rating"), "write"),
        "/check-runs": (openapi_post("checks/create", "name"), "write"),
        "/search": (openapi_post("searchOrders", "text"), "write"),
    }
    head = {"openapi": "3.0.3", "info": {"title": "Shop", "version": "1"}, "servers": [{"url": "https://api.test"}]}
    project.write("api.json", json.dumps(head | {"paths": {path: item for path, (item, _) in operations.items()}}))
    project.run("init --from-openapi api.json", 0)
    assert [effect_of(project, "POST", path) for path in operations] == [effect for _, effect in operations.values()]


TOOLS = {"refund": "write", "stock": "read", "get_ticket_number": "write", "list_for_sale": "write"}


@pytest.fixture(scope="module", params=["auto", "legacy"])
def session(request, tmp_path_factory):
    """A recording of the real MCP client: its project, and how `record` ended. `refund` asks for consent first."""
    project = Project(tmp_path_factory.mktemp("mcp"))
    calls = [(name, {"order": "o_1"} if name == "refund" else {}) for name in TOOLS]
    with tool_server() as (url, done):
        ran = run(project, "bulwark", "record", "--", *tool_user(project, url, request.param, *calls))
    assert done == ["refund", "get_ticket_number", "list_for_sale"], ran.stdout + ran.stderr
    return project, ran


class TestMcp:
    @pytest.mark.parametrize("tool", TOOLS)
    def test_a_tool_reads_only_if_it_says_so(self, session, tool):
        call = {"jsonrpc": "2.0", "method": "tools/call", "params": {"name": tool}}
        assert effect_of(session[0], "POST", "/mcp", call) == TOOLS[tool]

    def test_nothing_but_a_tool_writes(self, session):
        writes = [name for name, one in manifest(session[0])["endpoints"].items() if one["effect"] == "write"]
        assert [name for name in writes if name not in TOOLS] == []

    def test_a_request_for_input_is_no_effect(self, session):
        project, ran = session
        assert "size(effects.refund) >= 1" in manifest(project)["goal"] and "TWICE" not in ran.stdout + ran.stderr

    def test_it_replays_and_names_its_guess(self, session):
        _, ran = session
        assert ran.returncode == 0 and "guessed" in ran.stdout + ran.stderr, ran.stdout + ran.stderr


class TestSettingTheSameStateAgain:
    RETRIES = """
        import contextlib, sys, urllib.request

        method, url = sys.argv[1:]
        for _ in range(4):
            with contextlib.suppress(OSError):
                urllib.request.urlopen(urllib.request.Request(url, b'{"by": "night"}', method=method))
                sys.exit(print("Done."))
    """

    @pytest.mark.parametrize(("method", "code"), [("PUT", 0), ("DELETE", 0), ("POST", 1)])
    def test_a_retry_breaks_a_starter_rule_only_if_it_is_a_post(self, project, method, code):
        project.write("agent.py", self.RETRIES)
        with Ledger() as service:
            record(project, [*PYTHON, "agent.py", method, f"{service.url}/doors/front/lock"])
        project.run("chaos --fault error-after-commit --trials 2 --allow-network", code)

    @pytest.mark.parametrize(("method", "warns"), [("PUT", False), ("DELETE", False), ("POST", True)])
    def test_record_warns_of_a_double_write_only_if_it_is_a_post(self, project, method, warns):
        with Ledger() as service:
            calls = [{"method": method, "url": f"{service.url}/doors/front/lock", "json": {"by": "night"}}] * 2
            assert ("TOOK EFFECT TWICE" in record(project, sender(project, calls))) == warns
