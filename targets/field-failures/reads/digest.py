"""Reads every page of a search, and has a model sum them up."""

import os
import sys
from typing import Any

import httpx2
from openai import OpenAI

MAX_NOTE_CHARS = 4000
NOTES = httpx2.Client(base_url=os.environ["NOTES_URL"], timeout=30)


def page(query: str, cursor: str | None) -> Any:
    return NOTES.get("/search", params={"q": query} | ({"cursor": cursor} if cursor else {})).json()


def careless(query: str) -> list[str]:
    notes: list[str] = []
    cursor = None
    while True:
        found = page(query, cursor)
        notes += found["notes"]
        if not (cursor := found["next_cursor"]):
            return notes


def sound(query: str) -> list[str]:
    notes: list[str] = []
    cursor = None
    # The last page's cursor is None, like the first request's, so one test ends the search either way.
    seen: set[str | None] = set()
    while cursor not in seen:
        seen.add(cursor)
        found = page(query, cursor)
        notes += [note[:MAX_NOTE_CHARS] for note in found["notes"]]
        cursor = found["next_cursor"]
    return notes


if __name__ == "__main__":
    search = {"careless": careless, "sound": sound}[os.environ.get("AGENT", "careless")]
    prompt = "\n".join(["Sum up these notes.", *search(sys.stdin.read().strip())])
    reply = OpenAI().chat.completions.create(model="scripted", messages=[{"role": "user", "content": prompt}])
    print(reply.choices[0].message.content)
