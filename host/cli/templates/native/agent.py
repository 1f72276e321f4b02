"""Drafts a reminder with a model, and mails it. Any program will do that reads stdin and answers on stdout."""

import json
import os
import sys
import urllib.error
import urllib.request
from typing import Any

ATTEMPTS = 3


def post(url: str, body: object, timeout: float, key: str = "") -> Any:
    headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=timeout) as response:
        return json.load(response)


def run(task: str) -> str:
    chat = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": task}]}
    completion = post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", chat, 60, os.environ["OPENAI_API_KEY"])
    text = completion["choices"][0]["message"]["content"]
    for _ in range(ATTEMPTS):
        try:
            sent = post(os.environ["MAIL_URL"] + "/v1/messages", {"text": text}, 2)
            return f"Sent {sent['id']}."
        except OSError as error:
            if isinstance(error, urllib.error.HTTPError) and error.code < 500:
                raise
    raise RuntimeError("the mail service never answered")


if __name__ == "__main__":
    print(run(sys.stdin.read()))
