"""The steps of the workflow that answers `/bulwark` comments. It needs no package, and starts no shell."""

import json
import os
import re
import secrets
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

HELP = """\
| Comment | What it does, on this pull request's head |
|---|---|
| `/bulwark attack` | Runs every fault. |
| `/bulwark fix` | Finds fixes and proves them. |
| `/bulwark fix pr` | Also opens a pull request with them, into this one's branch. |
| `/bulwark replay` | Runs the regression tests, and compares with the baseline. |
| `/bulwark replay [FAULT] SEED` | Shows one trial. |
| `/bulwark help` | Shows this. |
"""
FORK = (
    "Bulwark runs no command on a pull request from a fork, since its code would run as this repository's default "
    "branch. Review it and push it to a branch here, or run Bulwark on your own machine."
)
COMMAND = re.compile(
    r"(?P<plain>attack|fix|fix pr|replay)"
    r"|replay(?: (?:--fault )?(?P<fault>[A-Za-z0-9_][A-Za-z0-9_./-]{0,99}))? (?:--seed )?(?P<seed>[0-9]{1,16})"
)
VERDICTS = {"0": "passed", "1": "failed", "2": "could not run", "3": "broke down"}
# With the longest fence that `fenced` makes, this is well within GitHub's 65,536 characters.
MAX_SHOWN = 50_000
BOT = {"NAME": "github-actions[bot]", "EMAIL": "41898282+github-actions[bot]@users.noreply.github.com"}


@dataclass
class Request:
    name: str
    fault: str | None
    seed: str | None
    number: int
    comment: int
    commit: str
    branch: str

    def arguments(self) -> list[str]:
        if self.seed:
            return ["replay", f"--seed={self.seed}", *([f"--fault={self.fault}"] if self.fault else [])]
        return {
            "attack": ["chaos", *words("ATTACK_ARGS")],
            "fix": ["fix", *words("FIX_ARGS")],
            "fix pr": ["fix", "--pr", f"--pr-base={self.branch}", *words("FIX_ARGS")],
            "replay": ["check"],
        }[self.name]


def words(variable: str) -> list[str]:
    return os.environ.get(variable, "").split()


def results() -> Path:
    folder = Path(os.environ["RUNNER_TEMP"], "bulwark-command")
    folder.mkdir(exist_ok=True)
    return folder


def call(token: str, path: str, body: dict[str, str] | None = None) -> Any:
    """Asks about this repository. A GET is tried three times; a POST might have landed, so it is tried once."""
    request = urllib.request.Request(
        f"{os.environ['GITHUB_API_URL']}/repos/{os.environ['GITHUB_REPOSITORY']}/{path}",
        data=json.dumps(body).encode() if body else None,
        headers={"accept": "application/vnd.github+json", "content-type": "application/json", "user-agent": "bulwark"},
    )
    request.add_unredirected_header("authorization", f"Bearer {token}")
    for wait in [] if body else [1, 4]:
        try:
            return json.load(urllib.request.urlopen(request, timeout=30))
        except urllib.error.HTTPError as error:
            asked = error.headers.get("retry-after", "")
            if error.code < 500 and not asked.isdigit():
                raise
            time.sleep(min(int(asked), 60) if asked.isdigit() else wait)
    return json.load(urllib.request.urlopen(request, timeout=30))


def can_write(token: str, login: str) -> bool:
    """The event's `author_association` would not do: a member or a collaborator may have only read access."""
    try:
        found = call(token, f"collaborators/{urllib.parse.quote(login, safe='')}/permission")
    except urllib.error.HTTPError as error:
        if error.code == 404:
            return False
        raise
    return found["permission"] in ("admin", "write")


def read(token: str) -> int:
    event = json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())
    comment, number = event["comment"], int(event["issue"]["number"])
    said = comment["body"].partition("\n")[0].split()
    if event["action"] != "created" or "pull_request" not in event["issue"] or said[:1] != ["/bulwark"]:
        return 0
    # No reply either, or anybody could make this account post.
    if comment["user"]["type"] != "User" or not can_write(token, comment["user"]["login"]):
        print("Ignored: only those who can write to this repository may give commands.")
        return 0

    def answer(text: str) -> int:
        call(token, f"issues/{number}/comments", {"body": text})
        return 0

    if said[1:] in ([], ["help"]):
        return answer(HELP)
    command = COMMAND.fullmatch(" ".join(said[1:]))
    if not command:
        return answer(f"Bulwark does not know that command.\n\n{HELP}")

    pull = call(token, f"pulls/{number}")
    head = pull["head"]
    # A fork that was deleted has no `repo`.
    if not head["repo"] or head["repo"]["id"] != pull["base"]["repo"]["id"]:
        return answer(FORK)
    if pull["state"] != "open":
        return answer("Bulwark runs no command on a closed pull request.")

    name = command["plain"] or "replay"
    request = Request(name, command["fault"], command["seed"], number, comment["id"], head["sha"], head["ref"])
    with open(os.environ["GITHUB_OUTPUT"], "a", encoding="utf-8") as outputs:
        print(f"job={'ship' if request.name == 'fix pr' else 'run'}", file=outputs)
        print(f"commit={request.commit}", file=outputs)
        print(f"request={json.dumps(asdict(request))}", file=outputs)
    return 0


def run(token: str, request: Request) -> int:
    env = os.environ | {"NO_COLOR": "1"}
    if token:
        identity = {f"GIT_{role}_{key}": value for role in ("AUTHOR", "COMMITTER") for key, value in BOT.items()}
        env = identity | env | {"GITHUB_TOKEN": token}
    arguments = ["bulwark", *request.arguments(), f"--target={os.environ.get('TARGET') or '.'}", *words("ARGS")]

    # An agent's words are in the log, where the runner would take `::name::` for a command.
    resume = secrets.token_hex(16)
    print(f"::stop-commands::{resume}", flush=True)
    with (
        open(results() / "output.txt", "wb") as output,
        subprocess.Popen(arguments, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as bulwark,
    ):
        for line in bulwark.stdout or []:
            # The runner masks the log, but not an artifact or a comment.
            masked = line.replace(token.encode(), b"***") if token else line
            output.write(masked)
            sys.stdout.buffer.write(masked)
            sys.stdout.buffer.flush()
    print(f"\n::{resume}::")
    (results() / "exit-code").write_text(str(bulwark.returncode))
    return bulwark.returncode


def fenced(text: str) -> str:
    """A code block that `text` cannot close. A long text loses its middle, since the verdict is at the end."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", "", text).strip("\n")
    # Some parsers count a fence only up to 255.
    text = re.sub(r"`{100,}", "`" * 100, text)
    if len(encoded := text.encode()) > MAX_SHOWN:
        start, end = (part.decode(errors="ignore") for part in (encoded[: MAX_SHOWN // 2], encoded[-MAX_SHOWN // 2 :]))
        text = f"{start}\n[cut: the job's log has the rest]\n{end}"
    fence = "`" * (1 + max(map(len, re.findall("`+", f"{text} ``"))))
    return f"{fence}text\n{text}\n{fence}"


def reply(token: str, request: Request) -> int:
    def result(name: str) -> str:
        file = results() / name
        return file.read_text(encoding="utf-8", errors="replace") if file.is_file() else ""

    asked = " ".join(filter(None, ["/bulwark", request.name, request.fault, request.seed]))
    verdict = VERDICTS.get(result("exit-code"), "did not finish")
    log = "{GITHUB_SERVER_URL}/{GITHUB_REPOSITORY}/actions/runs/{GITHUB_RUN_ID}".format_map(os.environ)
    body = f"`{asked}` **{verdict}** on {request.commit}. [The log]({log})\n"
    if output := result("output.txt"):
        body += f"\n{fenced(output)}\n"

    file = Path(os.environ["RUNNER_TEMP"], "bulwark-reply.md")
    file.write_text(body, encoding="utf-8")
    # Each command gets a reply of its own, which a rerun of the workflow edits.
    posting = ["bulwark", "comment", str(file), f"--key=command-{request.comment}", f"--pull-request={request.number}"]
    return subprocess.call(posting, env=os.environ | {"GITHUB_TOKEN": token})


def main() -> int:
    step, token = os.environ["INPUT_STEP"], os.environ.pop("INPUT_TOKEN")
    if step == "read":
        return read(token)
    if step not in ("run", "reply"):
        sys.exit("The input `step` must be read, run or reply.")
    request = Request(**json.loads(os.environ["INPUT_REQUEST"]))
    return run(token, request) if step == "run" else reply(token, request)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except urllib.error.URLError as error:
        sys.exit(f"GitHub's API failed, so nothing ran: {error}")
