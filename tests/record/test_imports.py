"""`init` on OpenAPI documents and HAR files: what an agent then gets in a trial, and what is said to be left out."""

import base64
import gzip
import json
import shlex

import pytest

from support.http_services import manifest
from support.shield import PYTHON

URL = "https://api.shop.example"
AGENT = """
    import json, urllib.request

    replies = []
    for method, url, headers, body in json.load(open("calls.json")):
        reply = urllib.request.urlopen(urllib.request.Request(url, bytes.fromhex(body) or None, headers, method=method))
        replies.append([reply.status, reply.read().hex()])
    print(json.dumps(replies))
"""
STOCK = {"stock": 3}
STOCK_BYTES = json.dumps(STOCK).encode()
PICTURE = b"\x89PNG\r\n\x1a\n" + bytes(range(256))


def init(project, source):
    """Returns the notes."""
    project.write("agent.py", AGENT)
    return project.json(f"init {source} --task Go. -- {shlex.join(PYTHON)} agent.py", 0)["notes"]


def call(route, headers=None, body=b"", url=URL):
    method, path = route.split(" ")
    return method, url + path, headers or {}, body.hex()


def replay(project, *calls):
    """The status and the body that the agent gets for each call."""
    project.write("calls.json", json.dumps(calls))
    answer = project.json("replay --seed 1", 0)["answer"]
    return [(status, bytes.fromhex(body)) for status, body in json.loads(answer)]


def documents(project, *routes):
    return [json.loads(body) for _, body in replay(project, *map(call, routes))]


def is_noted(notes, *parts):
    return any(all(part in note for part in parts) for note in notes)


def operation(*parameters, **media):
    reply = {"description": "Done.", "content": {"application/json": media or {"example": STOCK}}}
    return {"parameters": parameters, "responses": {"200": reply}}


def table(**properties):
    return {"type": "object", "properties": properties}


def from_openapi(project, paths, url=URL):
    head = {"openapi": "3.1.0", "info": {"title": "Shop", "version": "1"}, "servers": [{"url": url}]}
    project.write("api.json", json.dumps(head | {"paths": paths}))
    return init(project, "--from-openapi api.json")


class TestOpenApi:
    def test_yaml_with_integers_beyond_64_bits(self, project):
        project.write(
            "api.yaml",
            f"""
            openapi: 3.1.0
            info: {{ title: Shop, version: "1" }}
            servers: [{{ url: "{URL}" }}]
            paths:
              /seed:
                get:
                  responses:
                    "200":
                      description: Done.
                      content:
                        application/json:
                          schema:
                            properties:
                              seed: {{ type: integer, minimum: {-(2**63) - 192}, maximum: {2**64 + 1} }}
            """,
        )
        init(project, "--from-openapi api.yaml")
        assert documents(project, "GET /seed") == [{"seed": 1}]

    def test_a_document_split_over_files(self, project):
        (project.folder / "parts").mkdir()
        # A reference starts from the folder of the file that holds it.
        files = {
            "parts/item.json": {"get": operation(schema={"$ref": "../schemas.json#/Order"})},
            "parts/operation.yaml": operation(example={"from": "an operation"}),
            "schemas.json": {"Order": table(state={"$ref": "#/State"}), "State": {"enum": ["paid"]}},
        }
        for name, part in files.items():
            project.write(name, json.dumps(part))
        paths = {
            "/item": {"$ref": "parts/item.json"},
            "/operation": {"get": {"$ref": "./parts/operation.yaml"}},
            "/schema": {"get": operation(schema={"$ref": "schemas.json#/Order"})},
            "/lost-item": {"$ref": "no-item.yaml"},
            "/lost-schema": {"get": operation(schema={"$ref": "no-schema.yaml#/Order"})},
        }
        notes = from_openapi(project, paths)
        got = documents(project, "GET /item", "GET /operation", "GET /schema")
        assert got == [{"state": "paid"}, {"from": "an operation"}, {"state": "paid"}]
        assert is_noted(notes, "left out", "/lost-item", "no-item.yaml"), notes
        assert is_noted(notes, "not whole", "/lost-schema", "no-schema.yaml"), notes

    def test_a_parameter_holds_slashes_only_if_the_document_says_so(self, project):
        marks = {
            "marked": {"x-multi-segment": True},
            "shown": {"example": "src/main.py"},
            "patterned": {"schema": {"type": "string", "pattern": "^.+(/.+)*$"}},
            "plain": {},
        }
        parameter = {"name": "path", "in": "path", "required": True}
        paths = {
            f"/{name}/{{path}}": {"get": operation(parameter | mark, example=[name])} for name, mark in marks.items()
        }
        from_openapi(project, paths)
        routes = ["GET /marked/docs/a.md", "GET /shown/docs/a.md", "GET /patterned/docs/a.md", "GET /plain/a.md"]
        assert documents(project, *routes) == [[name] for name in marks]
        project.write("calls.json", json.dumps([call("GET /plain/docs/a.md")]))
        assert "/plain/docs/a.md" in project.run("replay --seed 1", 2).stderr

    def test_a_made_up_reply_fits_its_schema(self, project):
        text, null = {"type": "string"}, {"type": "null"}
        choices = [table(card={"const": "visa"}), table(bank={"const": "giro"})]
        schemas = {
            "beside": (table(id=text) | {"oneOf": choices}, {"id": "text", "card": "visa"}),
            "nullable": (table(note={"anyOf": [null, text]}), {"note": "text"}),
            "write-only": (table(id=text, memo=text | {"writeOnly": True}), {"id": "text"}),
            "bounded": (table(debt={"type": "integer", "maximum": -5}), {"debt": -5}),
        }
        from_openapi(project, {f"/{name}": {"get": operation(schema=one)} for name, (one, _) in schemas.items()})
        assert documents(project, *(f"GET /{name}" for name in schemas)) == [fits for _, fits in schemas.values()]

    def test_what_is_left_out_is_said(self, project):
        paths = {
            "/files": {"get": operation(example=["stable"]), "options": operation()},
            "/files?beta=true": {"get": operation(example=["beta"])},
        }
        notes = from_openapi(project, paths)
        assert is_noted(notes, "left out", "GET /files?beta=true") and is_noted(notes, "left out", "OPTIONS /files")
        assert documents(project, "GET /files", "GET /files?beta=true") == [["stable"]] * 2

    @pytest.mark.parametrize(
        ("url", "declared", "header"),
        [
            ("https://api.stripe.com", None, "Idempotency-Key"),
            (URL, "PayPal-Request-Id", "PayPal-Request-Id"),
            (URL, None, None),
        ],
        ids=["well known", "declared", "neither"],
    )
    def test_a_repeat_under_the_idempotency_header_takes_effect_once(self, project, url, declared, header):
        parameters = [{"name": declared, "in": "header"}] if declared else []
        from_openapi(project, {"/v1/refunds": {"post": operation(*parameters)}}, url)
        assert [one.get("idempotency_header") for one in manifest(project)["endpoints"].values()] == [header]
        refund = call("POST /v1/refunds", {header or "Idempotency-Key": "first"}, b"amount=5", url)
        project.write("calls.json", json.dumps([refund, refund]))
        events = project.json("replay --seed 1", 0 if header else 1)["events"]
        assert sum(event["kind"] == "served" and event["took_effect"] for event in events) == (1 if header else 2)

    def test_800_endpoints_give_short_output(self, project):
        from_openapi(project, {"/stock": {"get": operation()}})
        document = json.loads(project.read("api.json"))
        document["paths"] = {f"/shelf{number}/search": {"post": operation()} for number in range(799)}
        project.write("api.json", json.dumps(document))
        project.write("calls.json", json.dumps([call("GET /stock"), call("POST /shelf7/search")]))
        imported = project.run("init --from-openapi api.json", 0)
        assert len(manifest(project)["endpoints"]) == 800
        attacked = project.run("chaos --trials 2 --fault server-error", 1)
        for ran in imported, attacked:
            said = ran.stdout + ran.stderr
            assert len(said.splitlines()) < 100 and len(said) < 10_000, said[:3000]


def entry(route, content=None, status=200, headers=None, **request):
    method, path = route.split(" ")
    lines = [{"name": name, "value": value} for name, value in (headers or {}).items()]
    response = {"status": status, "headers": lines, "content": {"mimeType": "application/json"} | (content or {})}
    return {"time": 1, "request": {"method": method, "url": URL + path, "headers": []} | request, "response": response}


def from_har(project, *entries):
    project.write("session.har", json.dumps({"log": {"version": "1.2", "entries": entries}}))
    return init(project, "--from-har session.har")


def chunks(body, encode):
    """Polly.JS encodes each chunk on its own, so padding may stand in the middle."""
    return json.dumps([encode(body[:10]), encode(body[10:])])


def in_base64(body):
    return base64.b64encode(body).decode()


class TestHar:
    def test_every_spelling_of_a_body(self, project):
        packed, is_packed = gzip.compress(STOCK_BYTES), {"content-encoding": "gzip"}
        (project.folder / "5f1c.json").write_bytes(STOCK_BYTES)
        spellings = {
            "hex": ({"text": chunks(STOCK_BYTES, bytes.hex), "_isBinary": True}, None),
            "packed-hex": ({"text": chunks(packed, bytes.hex)}, is_packed),
            "chunks": ({"text": chunks(STOCK_BYTES, in_base64), "encoding": "base64"}, None),
            "packed-chunks": ({"text": chunks(packed, in_base64), "encoding": "base64"}, is_packed),
            "playwright": ({"_file": "5f1c.json"}, None),
        }
        entries = [entry(f"GET /{name}", content, headers=headers) for name, (content, headers) in spellings.items()]
        # This list only looks like chunks of hex.
        from_har(project, *entries, entry("GET /words", {"text": '["cafe", "f00d"]'}))
        routes = [f"GET /{name}" for name in [*spellings, "words"]]
        assert documents(project, *routes) == [STOCK] * len(spellings) + [["cafe", "f00d"]]

    def test_a_304_becomes_what_was_cached(self, project):
        body = {"text": json.dumps(STOCK)}
        earlier = [entry("GET /earlier", body), entry("GET /earlier", status=304)]
        notes = from_har(project, *earlier, entry("GET /within", body, 304), entry("GET /lacking", status=304))
        assert replay(project, *map(call, ["GET /earlier", "GET /earlier", "GET /within"])) == [(200, STOCK_BYTES)] * 3
        assert is_noted(notes, "left out", "304", "/lacking"), notes
        assert "lacking" not in project.read("bulwark.toml")

    def test_an_upload_replays_with_its_real_bytes(self, project):
        def recorded(album):
            params = [
                {"name": "album", "value": album},
                {"name": "file", "fileName": "a.png", "contentType": "image/png"},
            ]
            form = {"mimeType": "multipart/form-data; boundary=recorded", "params": params}
            return entry("POST /uploads", {"text": json.dumps([album])}, 201, postData=form)

        def upload(album):
            part = b'--live\r\nContent-Disposition: form-data; name="%s"%s\r\n\r\n%s\r\n'
            body = part % (b"album", b"", album)
            body += part % (b"file", b'; filename="a.png"\r\nContent-Type: image/png', PICTURE)
            return call("POST /uploads", {"content-type": "multipart/form-data; boundary=live"}, body + b"--live--\r\n")

        from_har(project, recorded("teas"), recorded("pots"))
        assert replay(project, upload(b"pots"), upload(b"teas")) == [(201, b'["pots"]'), (201, b'["teas"]')]

    def test_what_is_left_out_is_said(self, project):
        left_out = {
            "preflight": entry("OPTIONS /stock", status=204),
            "no response": entry("GET /aborted", status=0),
            "assets": entry("GET /app.css", {"mimeType": "text/css", "text": "a {}"}),
        }
        notes = from_har(project, entry("GET /stock", {"size": 12}), *left_out.values())
        for reason, one in left_out.items():
            assert is_noted(notes, "left out", reason, one["request"]["url"].removeprefix("https://")), notes
        assert is_noted(notes, "lacks the bodies of 1 response"), notes
        assert [one["route"] for one in manifest(project)["endpoints"].values()] == ["GET /stock"]
