"""Sends the calls in `calls.json` with `requests`, and prints each response as it arrived, as a line of JSON.

A call has a `url`, and any other arguments of a `requests.Request`. With `chunks`, its body is sent in those.
"""

import json
from pathlib import Path

import requests

with requests.Session() as session:
    for call in json.loads(Path("calls.json").read_text()):
        if "chunks" in call:
            call["data"] = (chunk.encode() for chunk in call.pop("chunks"))
        request = session.prepare_request(requests.Request(**{"method": "POST"} | call))
        # `requests` would spell the query in its own way.
        request.url = call["url"]
        settings = session.merge_environment_settings(request.url, {}, True, None, None)
        try:
            reply = session.send(request, allow_redirects=False, **settings)
            lines = [(name.lower(), value) for name, value in reply.raw.headers.items()]
            print(json.dumps({"status": reply.status_code, "lines": lines, "body": reply.raw.read().hex()}))
        except requests.ConnectionError:
            print(json.dumps({"status": None}))
        session.cookies.clear()
