"""What the jobs that hold a writing token share. It needs no package, and starts no program.

Such a job cannot take `bulwark` from a cache, which a change's code may have written, so it posts from here.
All that it gets from a change's job is data, and may be anything.
"""

import functools
import http.client
import json
import os
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from email.message import Message
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

MAX_BYTES = 4 << 20
PAGE_SIZE = MAX_PAGES = 100
MAX_WAIT_SECONDS = 60
CUT = "\n\n*The rest did not fit. The job has the whole report.*\n"
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
NO_WIDTH = "\u200b"


class Failure(Exception):
    """Its text holds no URL, since a webhook's is a secret. `wait` is set if a rate limit asked for one."""

    def __init__(self, says: str, status: int = 0, wait: float | None = None):
        super().__init__(says)
        self.status, self.wait = status, wait


def asked_wait(status: int, headers: Message) -> float | None:
    if (seconds := headers.get("retry-after", "")).isdecimal():
        return int(seconds)
    reset = headers.get("x-ratelimit-reset", "")
    if status in (403, 429) and headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        return max(0, int(reset) - time.time())
    return MAX_WAIT_SECONDS if status == 429 else None


def send(who: str, method: str, url: str, body: Any = None, token: str = "") -> bytes:
    """One try. The token does not follow a redirect."""
    headers = {"content-type": "application/json", "user-agent": "bulwark"}
    try:
        request = urllib.request.Request(url, body and json.dumps(body).encode(), headers, method=method)
        if token:
            request.add_unredirected_header("authorization", f"Bearer {token}")
        with urllib.request.urlopen(request, timeout=30) as response:
            return bytes(response.read(MAX_BYTES * 4))
    except urllib.error.HTTPError as error:
        raise Failure(f"{who} answered {error.code}", error.code, asked_wait(error.code, error.headers)) from None
    except (OSError, http.client.HTTPException, ValueError) as error:
        raise Failure(f"{who} could not be reached ({type(error).__name__})") from None


def persist(attempt: Callable[[], T], *, only_if_limited: bool = False) -> T:
    """Tries three times. So an attempt that creates something must first look whether it is there."""
    for pause in (1, 4):
        try:
            return attempt()
        except Failure as failure:
            may_pass = not only_if_limited and not 0 < failure.status < 500
            if (failure.wait is None and not may_pass) or (failure.wait or 0) > MAX_WAIT_SECONDS:
                raise
            time.sleep(pause if failure.wait is None else failure.wait)
    return attempt()


@dataclass
class Project:
    """A project on GitHub or GitLab. `path` is below the API's root."""

    is_github: bool
    api: str
    path: str
    token: str

    @classmethod
    def on_github(cls, token: str) -> "Project":
        return cls(True, os.environ["GITHUB_API_URL"], f"/repos/{os.environ['GITHUB_REPOSITORY']}", token)

    def raw(self, method: str, path: str, body: Any = None) -> bytes:
        """A path that starts with `/` is below the API's root, and any other below the project."""
        url = self.api + (path if path.startswith("/") else f"{self.path}/{path}".rstrip("/"))
        return send("GitHub" if self.is_github else "GitLab", method, url, body, self.token)

    def call(self, method: str, path: str, body: Any = None) -> Any:
        try:
            return json.loads(self.raw(method, path, body))
        except ValueError:
            raise Failure("the host answered with no JSON") from None

    def get(self, path: str) -> Any:
        return persist(lambda: self.call("GET", path))

    def listing(self, path: str) -> Iterator[Any]:
        """Pages go by number, since a `link` could lead the token elsewhere."""
        for page in range(1, MAX_PAGES + 1):
            items = self.get(f"{path}{'&' if '?' in path else '?'}per_page={PAGE_SIZE}&page={page}")
            yield from items
            if len(items) < PAGE_SIZE:
                return
        raise Failure(f"the host lists more than {MAX_PAGES * PAGE_SIZE} items")

    def fit(self, text: str) -> str:
        """As much as a comment or a description may hold, cut at a line."""
        most = 65_536 if self.is_github else 1_000_000
        if len(encoded := text.encode()) <= most:
            return text
        return encoded[: most - len(CUT)].decode(errors="ignore").rpartition("\n")[0] + CUT

    def comments(self, number: int) -> str:
        return f"issues/{number}/comments" if self.is_github else f"merge_requests/{number}/notes"

    def find_comment(self, number: int, key: str) -> Any:
        """Anybody can write the marker, so only the token's own account counts. An app has none, and is a bot."""
        try:
            field, value = "id", self.get("/user")["id"]
        except Failure as failure:
            if not self.is_github or failure.status != 403 or failure.wait is not None:
                raise
            field, value = "type", "Bot"
        for comment in self.listing(self.comments(number)):
            author = comment["user" if self.is_github else "author"] or {}
            if author.get(field) == value and (comment["body"] or "").startswith(marker(key)):
                return comment
        return None

    def keep_comment(self, number: int, key: str, markdown: str) -> None:
        """One comment for each key, as `bulwark comment` keeps it."""
        body = {"body": self.fit(marker(key) + markdown)}

        def attempt() -> None:
            if not (comment := self.find_comment(number, key)):
                self.call("POST", self.comments(number), body)
            elif self.is_github:
                self.call("PATCH", f"issues/comments/{comment['id']}", body)
            else:
                self.call("PUT", f"{self.comments(number)}/{comment['id']}", body)

        persist(attempt)


def marker(key: str) -> str:
    return f"<!-- bulwark:{key} -->\n"


def text_of(file: Path, most: int = MAX_BYTES) -> str:
    """A file of an artifact. Anything but a plain file is taken for none."""
    if file.is_symlink() or not file.is_file():
        return ""
    with file.open("rb") as opened:
        return opened.read(most).decode(errors="replace")


def inert(markdown: str) -> str:
    """Markdown that gives no command, such as GitLab's `/merge`, mentions nobody and closes no issue.

    Bulwark's own reports are like that already. Code is not spared, since hosts differ on where it ends.
    """
    starts = r"(?m)^[^\S\n]*(?=/)|(?<![A-Za-z0-9])@(?=[^\s\u200b])|#(?=\d)|&(?=#|commat;|num;)"
    return re.sub(starts, rf"\g<0>{NO_WIDTH}", CONTROLS.sub("", markdown))


def chat_messages(printed: str) -> dict[str, Any]:
    """Messages made anew from the words in what `--dry-run-notify` printed, by the name of their chat."""

    def plain(text: str, units: int) -> str:
        text = CONTROLS.sub("", text).replace("<", "\u2039").replace(">", "\u203a").replace("://", f":{NO_WIDTH}//")
        text = re.sub(f"@(?!{NO_WIDTH})", f"@{NO_WIDTH}", text)
        return text.encode("utf-16-le")[: 2 * units].decode("utf-16-le", errors="ignore").strip() or "-"

    def escaped(text: str) -> str:
        """An underscore within a word marks nothing, so it stays as it is."""
        return re.sub(r"[\\`*\[\]|~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    try:
        slack, discord = (json.loads(re.findall(f"(?m)^{name}: (.*)", printed)[-1]) for name in ("slack", "discord"))
        title, body = (block["text"]["text"] for block in slack["blocks"])
        colour = int(discord["embeds"][0]["color"]) & 0xFFFFFF
        # Discord takes 256 and 4,096 units, and an escape may double a text.
        embed = {"title": escaped(plain(title, 128)), "description": escaped(plain(body, 2048)), "color": colour}
        title, body = plain(title, 150), plain(body, 3000)
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return {}
    parts = [("header", title), ("section", body)]
    blocks = [{"type": kind, "text": {"type": "plain_text", "text": text, "emoji": False}} for kind, text in parts]
    return {
        "Slack": {"text": title.replace("&", "&amp;"), "mrkdwn": False, "unfurl_links": False, "blocks": blocks},
        "Discord": {"embeds": [embed], "allowed_mentions": {"parse": []}},
    }


def notify(printed: str) -> None:
    """Sends to SLACK_WEBHOOK_URL and DISCORD_WEBHOOK_URL, whichever is set. A failure is a warning."""
    for chat, message in chat_messages(printed).items():
        if url := os.environ.get(f"{chat.upper()}_WEBHOOK_URL", "").strip():
            try:
                # Nothing can tell whether a message that met an error arrived.
                persist(functools.partial(send, chat, "POST", url, message), only_if_limited=True)
            except Failure as failure:
                print(f"Warning: the summary was not sent: {failure}")
