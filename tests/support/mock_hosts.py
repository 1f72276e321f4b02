"""Local stand-ins for GitHub, GitLab, Slack and Discord, with their documented limits, paging and errors.

They model only the calls that Bulwark and its workflows make.
"""

import itertools
import json
import math
import re
import subprocess
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

# Every credential here holds this, so that one search finds any of them.
SECRET = "s3cr3t0f7h3s74nd1n"


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: object
    body: bytes

    def fields(self):
        """The JSON body, or None if it is not a JSON object."""
        try:
            found = json.loads(self.body)
        except ValueError:
            return None
        return found if isinstance(found, dict) else None


@dataclass
class Reply(Exception):
    """A body that is a string is sent as text, and any other as JSON. Status 0 breaks the connection."""

    status: int
    body: object = ""
    headers: dict = field(default_factory=dict)


BAD_GATEWAY = Reply(502, "<html><body><h1>502 Bad Gateway</h1></body></html>", {"content-type": "text/html"})
HANG_UP = Reply(0)


@dataclass
class Mishap:
    method: str
    reply: Reply
    times: float
    lands: bool


class Host:
    """A server on loopback. `requests` has all that it got, and `impatient` those that ignored a rate limit."""

    def __init__(self):
        self.requests, self.impatient, self.mishaps = [], [], []
        self.pending_limit, self.limited_until = None, 0
        self.lock = threading.Lock()
        host = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def serve(self):
                url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("content-length", 0)))
                with host.lock:
                    reply = host.serve(Request(self.command, url.path, dict(parse_qsl(url.query)), self.headers, body))
                if not reply.status:
                    self.close_connection = True
                    return
                is_text = isinstance(reply.body, str)
                content = (reply.body if is_text else json.dumps(reply.body)).encode()
                self.send_response(reply.status)
                headers = {"content-type": "text/plain" if is_text else "application/json"} | reply.headers
                for name, value in (headers | {"content-length": len(content)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(content)

            do_GET = do_POST = do_PATCH = do_PUT = serve

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.origin = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=[0.02], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.server.shutdown()
        self.server.server_close()

    def fail(self, method, reply, *, times=1, lands=False):
        """Gives `reply` to the next requests with this method. If they `land`, they are carried out first."""
        self.mishaps.append(Mishap(method, reply, times, lands))

    def limit(self, method, seconds, **style):
        """From the next request with this method, refuses all for this long."""
        self.pending_limit = (method, seconds, style)

    def count(self, method):
        return sum(request.method == method for request in self.requests)

    def serve(self, request):
        self.requests.append(request)
        if time.time() < self.limited_until:
            self.impatient.append(request)
            return self.rate_limited(self.limited_until - time.time(), **self.limit_style)
        if self.pending_limit and self.pending_limit[0] == request.method:
            (_, seconds, self.limit_style), self.pending_limit = self.pending_limit, None
            self.limited_until = time.time() + seconds
            return self.rate_limited(seconds, **self.limit_style)
        for mishap in self.mishaps:
            if mishap.times and mishap.method == request.method:
                mishap.times -= 1
                if mishap.lands:
                    self.try_to_answer(request)
                return mishap.reply
        return self.try_to_answer(request)

    def try_to_answer(self, request):
        try:
            return self.answer(request)
        except Reply as refusal:
            return refusal


class Forge(Host):
    """The project acme/shop, with one open request. With `remote` set, a new one needs its branches there."""

    PROJECT, NUMBER = "acme/shop", 7

    def __init__(self):
        super().__init__()
        self.api = self.origin + self.PREFIX
        self.comments, self.pulls, self.remote = [], [], None
        # Past 32 bits, as real ones are.
        self.ids = itertools.count(2**32)
        self.accounts = {}

    def account(self, name):
        return self.accounts.setdefault(name, self.describe(name, len(self.accounts) + 1))

    def bodies(self):
        return [comment["body"] for comment in self.comments]

    def has_branch(self, name):
        if self.remote is None:
            return True
        return subprocess.call(["git", "-C", self.remote, "show-ref", "--verify", "--quiet", f"refs/heads/{name}"]) == 0

    def route(self, request, routes):
        for pattern, handler in routes.items():
            if found := re.fullmatch(pattern, f"{request.method} {request.path.removeprefix(self.PREFIX)}"):
                return handler(request, *found.groups()) if request.path.startswith(self.PREFIX) else self.NOT_FOUND
        return self.NOT_FOUND

    def page(self, request, items, default):
        size, number = min(int(request.query.get("per_page", default)), 100), int(request.query.get("page", 1))
        last = max(1, math.ceil(len(items) / size))
        pages = {"prev": number - 1, "next": number + 1, "first": 1, "last": last}
        pages = {relation: page for relation, page in pages.items() if 1 <= page <= last and page != number}
        links = [
            f'<{self.origin}{request.path}?{urlencode(request.query | {"page": page})}>; rel="{relation}"'
            for relation, page in pages.items()
        ]
        reply = Reply(200, items[(number - 1) * size : number * size], {"link": ", ".join(links)} if links else {})
        return reply, {"page": number, "per-page": size, "total": len(items), "total-pages": last} | pages

    def find(self, items, key, value):
        for item in items:
            if item[key] == int(value):
                return item
        raise self.NOT_FOUND


class GitHub(Forge):
    # As on an Enterprise Server, so that a client that drops the path is caught.
    PREFIX, MAX_BODY, BOT = "/api/v3", 65_536, "github-actions[bot]"
    NOT_FOUND = Reply(404, {"message": "Not Found", "status": "404"})
    FORBIDDEN = Reply(403, {"message": "Resource not accessible by integration", "status": "403"})

    def __init__(self):
        super().__init__()
        self.roles = {"ada": "admin", "max": "maintain", "wendy": "write", "tri": "triage", "reed": "read"}
        self.tokens = {}
        self.me, self.token = "ada", f"ghp_{SECRET}"
        self.tokens[self.token] = (self.me, {"pull-requests": "write"})
        self.repository = {"id": 1, "full_name": self.PROJECT, "url": f"{self.api}/repos/{self.PROJECT}"}
        self.add_pull(self.NUMBER, "feature", "main", "A change", "")

    def app_token(self, permissions):
        """A token such as a job gets."""
        token = f"ghs_{SECRET}{len(self.tokens)}"
        self.tokens[token] = (self.BOT, permissions)
        return token

    def env(self):
        return {"GITHUB_TOKEN": self.token, "GITHUB_REPOSITORY": self.PROJECT, "GITHUB_API_URL": self.api}

    def describe(self, name, number):
        return {"id": number, "login": name, "type": "Bot" if name.endswith("[bot]") else "User"}

    def add_comment(self, author, body, number=Forge.NUMBER):
        comment = {"id": next(self.ids), "user": self.account(author), "body": body, "number": number}
        comment["url"] = f"{self.repository['url']}/issues/comments/{comment['id']}"
        comment["html_url"] = f"{self.origin}/{self.PROJECT}/pull/{number}#issuecomment-{comment['id']}"
        self.comments.append(comment)
        return comment

    def add_pull(self, number, head, base, title, body):
        pull = {"id": next(self.ids), "number": number, "state": "open", "title": title, "body": body}
        pull |= {side: {"ref": ref, "repo": self.repository} for side, ref in [("head", head), ("base", base)]}
        pull["url"] = f"{self.repository['url']}/pulls/{number}"
        pull["html_url"] = f"{self.origin}/{self.PROJECT}/pull/{number}"
        self.pulls.append(pull)
        return pull

    def opened(self):
        """The requests after the first, as (from, into, body, link)."""
        return [(pull["head"]["ref"], pull["base"]["ref"], pull["body"], pull["html_url"]) for pull in self.pulls[1:]]

    def rate_limited(self, seconds, *, status=403, primary=False):
        reset = math.ceil(time.time() + (seconds if primary else 3600))
        headers = {"x-ratelimit-limit": 5000, "x-ratelimit-remaining": 0 if primary else 99, "x-ratelimit-reset": reset}
        if primary:
            return Reply(status, {"message": "API rate limit exceeded for user ID 1."}, headers)
        message = "You have exceeded a secondary rate limit. Please wait a few minutes before you try again."
        return Reply(status, {"message": message}, headers | {"retry-after": math.ceil(seconds)})

    def answer(self, request):
        if not request.headers.get("user-agent"):
            return Reply(403, "Request forbidden by administrative rules. Please make sure it has a User-Agent header.")
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() not in ("bearer", "token") or token not in self.tokens:
            return Reply(401, {"message": "Bad credentials", "status": "401"})
        request.author, permissions = self.tokens[token]
        if request.method != "GET":
            if permissions.get("pull-requests") != "write":
                return self.FORBIDDEN
            if request.fields() is None:
                return Reply(400, {"message": "Problems parsing JSON", "status": "400"})
        ours = f"/repos/{self.PROJECT}"
        routes = {
            "GET /user": self.get_user,
            rf"GET {ours}/collaborators/([^/]+)/permission": self.get_permission,
            rf"GET {ours}/issues/(\d+)/comments": self.list_comments,
            rf"POST {ours}/issues/(\d+)/comments": self.post_comment,
            rf"PATCH {ours}/issues/comments/(\d+)": self.edit_comment,
            rf"GET {ours}/pulls/(\d+)": lambda _, number: Reply(200, self.find(self.pulls, "number", number)),
            rf"GET {ours}/pulls": self.list_pulls,
            rf"POST {ours}/pulls": self.post_pull,
        }
        reply = self.route(request, routes)
        # Every reply has these, so they alone do not mean that a 403 is a rate limit.
        quota = {"x-ratelimit-limit": 5000, "x-ratelimit-remaining": 4999, "x-ratelimit-reset": int(time.time()) + 3600}
        return Reply(reply.status, reply.body, reply.headers | quota)

    def invalid(self, resource, **error):
        return Reply(422, {"message": "Validation Failed", "errors": [{"resource": resource} | error], "status": "422"})

    def checked_body(self, request, resource="IssueComment"):
        body = request.fields().get("body") or ""
        if len(body) > self.MAX_BODY:
            message = f"Body is too long (maximum is {self.MAX_BODY} characters)"
            raise self.invalid(resource, code="custom", field="body", message=message)
        if resource == "IssueComment" and not body.strip():
            raise self.invalid(resource, code="missing_field", field="body")
        return body

    def get_user(self, request):
        return self.FORBIDDEN if request.author == self.BOT else Reply(200, self.account(request.author))

    def get_permission(self, _, login):
        # Of a public repository, anybody who exists is a reader.
        if login == "ghost":
            return Reply(404, {"message": "ghost is not a user", "status": "404"})
        role = self.roles.get(login, "read")
        legacy = {"maintain": "write", "triage": "read"}.get(role, role)
        return Reply(200, {"permission": legacy, "role_name": role, "user": self.account(login)})

    def list_comments(self, request, number):
        self.find(self.pulls, "number", number)
        return self.page(request, [comment for comment in self.comments if comment["number"] == int(number)], 30)[0]

    def post_comment(self, request, number):
        self.find(self.pulls, "number", number)
        return Reply(201, self.add_comment(request.author, self.checked_body(request), int(number)))

    def edit_comment(self, request, number):
        # Whoever can write may edit anybody's comment, so GitHub would not stop a client that an impostor fooled.
        comment = self.find(self.comments, "id", number)
        comment["body"] = self.checked_body(request)
        return Reply(200, comment)

    def list_pulls(self, request):
        state, (owner, _, branch) = request.query.get("state", "open"), request.query.get("head", "").partition(":")
        # A `head` with no owner filters nothing.
        found = [pull for pull in self.pulls if not branch or (owner, branch) == ("acme", pull["head"]["ref"])]
        return self.page(request, [pull for pull in found[::-1] if state in ("all", pull["state"])], 30)[0]

    def post_pull(self, request):
        fields = request.fields()
        sides = {"head": fields.get("head", "").removeprefix("acme:"), "base": fields.get("base", "")}
        for side, branch in sides.items():
            if not branch or not self.has_branch(branch):
                return self.invalid("PullRequest", field=side, code="invalid")
        if not 0 < len(fields.get("title", "")) <= 256:
            return self.invalid("PullRequest", field="title", code="invalid")
        if any(pull["state"] == "open" and all(pull[key]["ref"] == sides[key] for key in sides) for pull in self.pulls):
            message = f"A pull request already exists for acme:{sides['head']}."
            return self.invalid("PullRequest", code="custom", message=message)
        body = self.checked_body(request, "PullRequest")
        return Reply(201, self.add_pull(self.NUMBER + len(self.pulls), *sides.values(), fields["title"], body))


class GitLab(Forge):
    PREFIX, MAX_BODY, PROJECT_ID = "/api/v4", 1_000_000, "42"
    NOT_FOUND = Reply(404, {"message": "404 Not found"})
    FORBIDDEN = Reply(403, {"message": "403 Forbidden"})

    def __init__(self):
        super().__init__()
        self.me, self.token, self.read_only_token = "project_42_bot", f"glpat-{SECRET}", f"glpat-{SECRET}-read"
        self.quick_actions = []
        self.add_pull(self.NUMBER, "feature", "main", "A change", "")

    def env(self):
        return {"GITLAB_TOKEN": self.token, "CI_PROJECT_ID": self.PROJECT_ID, "CI_API_V4_URL": self.api}

    def describe(self, name, number):
        return {"id": number, "username": name, "state": "active"}

    def add_comment(self, author, body, number=Forge.NUMBER):
        note = {"id": next(self.ids), "author": self.account(author), "body": body, "noteable_iid": number}
        self.comments.append(note | {"system": False, "noteable_type": "MergeRequest"})
        return self.comments[-1]

    def add_pull(self, number, source, target, title, description):
        pull = {"id": next(self.ids), "iid": number, "state": "opened", "title": title, "description": description}
        pull |= {"source_branch": source, "target_branch": target}
        pull |= dict.fromkeys(["project_id", "source_project_id", "target_project_id"], int(self.PROJECT_ID))
        pull["web_url"] = f"{self.origin}/{self.PROJECT}/-/merge_requests/{number}"
        self.pulls.append(pull)
        return pull

    def opened(self):
        keys = ("source_branch", "target_branch", "description", "web_url")
        return [tuple(pull[key] for key in keys) for pull in self.pulls[1:]]

    def rate_limited(self, seconds):
        headers = {"ratelimit-remaining": 0, "ratelimit-reset": math.ceil(time.time() + seconds)}
        return Reply(429, "Retry later\n", headers | {"retry-after": math.ceil(seconds)})

    def answer(self, request):
        token = request.headers.get("private-token") or request.headers.get("authorization", "").removeprefix("Bearer ")
        if token not in (self.token, self.read_only_token):
            return Reply(401, {"message": "401 Unauthorized"})
        if request.method != "GET":
            if token == self.read_only_token:
                return Reply(403, {"error": "insufficient_scope", "scope": "api"})
            if request.fields() is None or "json" not in request.headers.get("content-type", ""):
                return Reply(400, {"error": "body is missing"})
        project = re.match(rf"{self.PREFIX}/projects/([^/]+)", request.path)
        if project and unquote(project[1]) not in (self.PROJECT_ID, self.PROJECT):
            return Reply(404, {"message": "404 Project Not Found"})
        ours = "/projects/[^/]+/merge_requests"
        routes = {
            "GET /user": lambda _: Reply(200, self.account(self.me)),
            rf"GET {ours}/(\d+)/notes": self.list_notes,
            rf"POST {ours}/(\d+)/notes": self.post_note,
            rf"PUT {ours}/(\d+)/notes/(\d+)": self.edit_note,
            f"GET {ours}": self.list_pulls,
            f"POST {ours}": self.post_pull,
        }
        return self.route(request, routes)

    def listing(self, request, items):
        """The newest come first, unless the request says otherwise."""
        reply, pages = self.page(request, items if request.query.get("sort") == "asc" else items[::-1], 20)
        reply.headers |= {f"x-{name}": pages[name] for name in ("page", "per-page", "total", "total-pages")}
        reply.headers |= {f"x-{name}-page": pages.get(name, "") for name in ("next", "prev")}
        return reply

    def run_quick_actions(self, text):
        """Notes the lines that GitLab could take for commands. It spares only code in plain fences, as old ones did."""
        outside = re.sub(r"(?ms)^```.+?\n```$", "", text.replace("\r", ""))
        self.quick_actions += re.findall(r"(?mi)^/[a-z_]+(?: .*)?$", outside)
        return text.rstrip()

    def checked_body(self, request):
        body = request.fields().get("body") or ""
        if not body.strip():
            raise Reply(400, {"error": "body is missing"})
        if len(body) > self.MAX_BODY:
            raise Reply(400, {"message": f"400 Bad request - Note is too long (maximum is {self.MAX_BODY} characters)"})
        return self.run_quick_actions(body)

    def notes(self, number):
        self.find(self.pulls, "iid", number)
        return [note for note in self.comments if note["noteable_iid"] == int(number)]

    def list_notes(self, request, number):
        return self.listing(request, self.notes(number))

    def post_note(self, request, number):
        self.notes(number)
        return Reply(201, self.add_comment(self.me, self.checked_body(request), int(number)))

    def edit_note(self, request, number, note_id):
        note = self.find(self.notes(number), "id", note_id)
        if note["author"]["username"] != self.me:
            return self.FORBIDDEN
        note["body"] = self.checked_body(request)
        return Reply(200, note)

    def list_pulls(self, request):
        wanted = {key: request.query.get(key) for key in ("source_branch", "target_branch", "state")}
        fits = [pull for pull in self.pulls if all(wanted[key] in (None, "all", pull[key]) for key in wanted)]
        return self.listing(request, fits)

    def post_pull(self, request):
        fields = request.fields()
        for key in ("source_branch", "target_branch", "title"):
            if not fields.get(key):
                return Reply(400, {"error": f"{key} is missing"})
            if key != "title" and not self.has_branch(fields[key]):
                return Reply(400, {"message": {key: ["does not exist"]}})
        if len(fields["title"]) > 255 or len(fields.get("description", "")) > 1_048_576:
            return Reply(400, {"message": {"base": ["is too long"]}})
        sides = fields["source_branch"], fields["target_branch"]
        for pull in self.pulls:
            if pull["state"] == "opened" and (pull["source_branch"], pull["target_branch"]) == sides:
                message = f"Another open merge request already exists for this source branch: !{pull['iid']}"
                return Reply(409, {"message": [message]})
        description = self.run_quick_actions(fields.get("description", ""))
        return Reply(201, self.add_pull(self.NUMBER + len(self.pulls), *sides, fields["title"], description))


def nodes(value):
    """Every object within a JSON value."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from nodes(child)


def units(text):
    """The length in UTF-16, which is the stricter reading of a limit on characters."""
    return len(text.encode("utf-16-le")) // 2


class Slack(Host):
    """An incoming webhook. `live` has the mentions and links in what it accepted."""

    PATH = f"/services/T0000/B0000/{SECRET}"

    def __init__(self):
        super().__init__()
        self.url, self.messages, self.live = self.origin + self.PATH, [], []

    def env(self):
        return {"SLACK_WEBHOOK_URL": self.url}

    def rate_limited(self, seconds):
        return Reply(429, "rate_limited", {"retry-after": math.ceil(seconds)})

    def answer(self, request):
        if request.path != self.PATH:
            return Reply(404, "no_service")
        message = request.fields()
        if request.method != "POST" or message is None:
            return Reply(400, "invalid_payload")
        blocks = message.get("blocks") or []
        if not message.get("text") and not blocks:
            return Reply(400, "no_text")
        if len(blocks) > 50 or not all(map(self.is_valid, blocks)):
            return Reply(400, "invalid_blocks")
        self.messages.append(message)

        # The notification's text is parsed for `<…>` even with `mrkdwn` off.
        self.live += re.findall(r"<[^<>]+>", message.get("text", ""))
        for text in (node for node in nodes(blocks) if node.get("type") == "mrkdwn"):
            self.live += re.findall(r"<[^<>]+>" + ("" if text.get("verbatim") else r"|@\w+|https?://\S+"), text["text"])
        return Reply(200, "ok")

    def is_valid(self, block):
        def fits(text, limit, kinds=("plain_text", "mrkdwn")):
            return isinstance(text, dict) and text.get("type") in kinds and 0 < units(text.get("text", "")) <= limit

        def all_fit(texts, limit):
            return 0 < len(texts) <= 10 and all(fits(text, limit) for text in texts)

        match block:
            case {"type": "header", "text": text}:
                return fits(text, 150, ["plain_text"])
            case {"type": "section", "fields": fields}:
                return all_fit(fields, 2000) and ("text" not in block or fits(block["text"], 3000))
            case {"type": "section", "text": text}:
                return fits(text, 3000)
            case {"type": "context", "elements": elements}:
                return all_fit(elements, 3000)
        return block == {"type": "divider"}


class Discord(Host):
    """A webhook. `live` has the mentions that it would send, and the masked links that it would show."""

    PATH = f"/api/webhooks/123456789012345678/{SECRET:x<68}"

    def __init__(self):
        super().__init__()
        self.url, self.messages, self.live = self.origin + self.PATH, [], []

    def env(self):
        return {"DISCORD_WEBHOOK_URL": self.url}

    def rate_limited(self, seconds):
        body = {"message": "You are being rate limited.", "retry_after": round(seconds, 3), "global": False}
        headers = {"x-ratelimit-remaining": 0, "x-ratelimit-reset-after": round(seconds, 3), "via": "1.1 google"}
        return Reply(429, body, headers | {"retry-after": math.ceil(seconds)})

    def answer(self, request):
        if re.sub(r"^/api/v\d+", "/api", request.path) != self.PATH:
            return Reply(404, {"message": "Unknown Webhook", "code": 10015})
        message = request.fields()
        if message is None or "json" not in request.headers.get("content-type", ""):
            return Reply(400, {"message": "The request body contains invalid JSON.", "code": 50109})
        content, embeds = message.get("content") or "", message.get("embeds") or []
        if not content.strip() and not embeds:
            return Reply(400, {"message": "Cannot send an empty message", "code": 50006})

        fields = [item for embed in embeds for item in embed.get("fields", [])]
        texts = [(item.get(key, ""), limit) for item in fields for key, limit in [("name", 256), ("value", 1024)]]
        is_valid = all(text.strip() for text, _ in texts)
        for embed in embeds:
            texts += [(embed.get("title", ""), 256), (embed.get("description", ""), 4096)]
            texts += [(embed.get("footer", {}).get("text", ""), 2048), (embed.get("author", {}).get("name", ""), 256)]
            is_valid &= len(embed.get("fields", [])) <= 25
        is_valid &= len(embeds) <= 10 and sum(units(text) for text, _ in texts) <= 6000
        if not is_valid or any(units(text) > limit for text, limit in [*texts, (content, 2000)]):
            return Reply(400, {"message": "Invalid Form Body", "code": 50035})
        self.messages.append(message)

        if message.get("allowed_mentions", {"parse": True}).get("parse"):
            self.live += re.findall(r"@everyone|@here|<@[!&]?\d+>", content)
        for text in [content, *(text for text, _ in texts)]:
            markup = re.sub(r"(?s)\\.|```.+?```|``.+?``|`[^`]+`", "_", text)
            self.live += re.findall(r"\[[^\]]+\]\(<?https?://[^)]+\)|<[@#][!&]?\d+>", markup)
        return Reply(200, {"id": "1", "content": content}) if request.query.get("wait") == "true" else Reply(204)
