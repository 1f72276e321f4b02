"""The steps of the workflow that answers `/bulwark` comments. It needs no package, and starts no shell.

Only `run` starts anything of the change's, and only the other steps get a token.
"""

import argparse
import json
import os
import re
import secrets
import subprocess
import sys
import urllib.parse
from dataclasses import asdict, dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[3]))

from integrations.courier import CONTROLS, Failure, Project, text_of
from integrations.github import shipping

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
CANNOT_SHIP = (
    "The job `ship` of the current bulwark-commands.yml needs `contents: write`, and the repository must let Actions "
    "create pull requests."
)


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
            "fix pr": ["fix", "--apply", *words("FIX_ARGS")],
            "replay": ["check"],
        }[self.name]


def words(variable: str) -> list[str]:
    return os.environ.get(variable, "").split()


def results() -> Path:
    folder = Path(os.environ["RUNNER_TEMP"], "bulwark-command")
    folder.mkdir(exist_ok=True)
    return folder


def target() -> str:
    return os.environ.get("TARGET") or "."


def can_write(project: Project, login: str) -> bool:
    """The event's `author_association` would not do: a member or a collaborator may have only read access."""
    try:
        found = project.get(f"collaborators/{urllib.parse.quote(login, safe='')}/permission")
    except Failure as failure:
        if failure.status == 404:
            return False
        raise
    return found["permission"] in ("admin", "write")


def read(project: Project) -> int:
    event = json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())
    comment, number = event["comment"], int(event["issue"]["number"])
    said = comment["body"].partition("\n")[0].split()
    if event["action"] != "created" or "pull_request" not in event["issue"] or said[:1] != ["/bulwark"]:
        return 0
    # No reply either, or anybody could make this account post.
    if comment["user"]["type"] != "User" or not can_write(project, comment["user"]["login"]):
        print("Ignored: only those who can write to this repository may give commands.")
        return 0

    def answer(text: str) -> int:
        project.call("POST", project.comments(number), {"body": text})
        return 0

    if said[1:] in ([], ["help"]):
        return answer(HELP)
    command = COMMAND.fullmatch(" ".join(said[1:]))
    if not command:
        return answer(f"Bulwark does not know that command.\n\n{HELP}")

    pull = project.get(f"pulls/{number}")
    head = pull["head"]
    # A fork that was deleted has no `repo`.
    if not head["repo"] or head["repo"]["id"] != pull["base"]["repo"]["id"]:
        return answer(FORK)
    if pull["state"] != "open":
        return answer("Bulwark runs no command on a closed pull request.")

    name = command["plain"] or "replay"
    request = Request(name, command["fault"], command["seed"], number, comment["id"], head["sha"], head["ref"])
    with open(os.environ["GITHUB_OUTPUT"], "a", encoding="utf-8") as outputs:
        # Never `ship`: in older copies of the workflow, that job runs the agent with a token that writes.
        print("job=run", file=outputs)
        print(f"ships={json.dumps(request.name == 'fix pr')}", file=outputs)
        print(f"commit={request.commit}", file=outputs)
        print(f"request={json.dumps(asdict(request))}", file=outputs)
    return 0


def run(request: Request) -> int:
    env = os.environ | {"NO_COLOR": "1"}
    arguments = ["bulwark", *request.arguments(), f"--target={target()}", *words("ARGS")]

    # An agent's words are in the log, where the runner would take `::name::` for a command.
    resume = secrets.token_hex(16)
    print(f"::stop-commands::{resume}", flush=True)
    with (
        open(results() / "output.txt", "wb") as output,
        subprocess.Popen(arguments, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as bulwark,
    ):
        for line in bulwark.stdout or []:
            output.write(line)
            sys.stdout.buffer.write(line)
            sys.stdout.buffer.flush()
    print(f"\n::{resume}::")
    if request.name == "fix pr" and bulwark.returncode == 0:
        flags = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        flags.add_argument("--out", type=Path, default=".bulwark")
        (results() / "fixes.json").write_text(shipping.pack(request.commit, flags.parse_known_args(arguments)[0].out))
    (results() / "exit-code").write_text(str(bulwark.returncode))
    return bulwark.returncode


def fenced(text: str) -> str:
    """A code block that `text` cannot close. A long text loses its middle, since the verdict is at the end."""
    text = CONTROLS.sub("", text).strip("\n")
    # Some parsers count a fence only up to 255.
    text = re.sub(r"`{100,}", "`" * 100, text)
    if len(encoded := text.encode()) > MAX_SHOWN:
        start, end = (part.decode(errors="ignore") for part in (encoded[: MAX_SHOWN // 2], encoded[-MAX_SHOWN // 2 :]))
        text = f"{start}\n[cut: the job's log has the rest]\n{end}"
    fence = "`" * (1 + max(map(len, re.findall("`+", f"{text} ``"))))
    return f"{fence}text\n{text}\n{fence}"


def reply(project: Project, request: Request) -> int:
    asked = " ".join(filter(None, ["/bulwark", request.name, request.fault, request.seed]))
    verdict = VERDICTS.get(text_of(results() / "exit-code"), "did not finish")
    log = "{GITHUB_SERVER_URL}/{GITHUB_REPOSITORY}/actions/runs/{GITHUB_RUN_ID}".format_map(os.environ)
    body = f"`{asked}` **{verdict}** on {request.commit}. [The log]({log})\n"
    output, trouble = text_of(results() / "output.txt", 64 << 20), ""

    packed = text_of(results() / "fixes.json", shipping.MAX_PACKED_BYTES)
    if packed and (request.name, verdict) == ("fix pr", "passed"):
        try:
            fixes = shipping.Fixes.unpack(packed, target())
            output = output.replace(fixes.local, fixes.branch(request.commit))
            body += f"\nReview the fixes at {fixes.propose(project, request.commit, request.branch)}\n"
        except shipping.Refused as refusal:
            trouble = f"The fixes were not pushed: {refusal}."
        except Failure as failure:
            trouble = f"No pull request was opened: {failure}. {CANNOT_SHIP if failure.status == 403 else ''}".strip()
    if trouble:
        print(f"::error title=Bulwark::{trouble}")
        body += f"\n{trouble}\n"
    if output:
        body += f"\n{fenced(output)}\n"

    # Each command gets a reply of its own, which a rerun of the workflow edits.
    project.keep_comment(request.number, f"command-{request.comment}", body)
    return 1 if trouble else 0


def main() -> int:
    step, project = os.environ["INPUT_STEP"], Project.on_github(os.environ.pop("INPUT_TOKEN"))
    if step == "read":
        return read(project)
    if step not in ("run", "reply"):
        sys.exit("The input `step` must be read, run or reply.")
    request = Request(**json.loads(os.environ["INPUT_REQUEST"]))
    return run(request) if step == "run" else reply(project, request)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Failure as failure:
        sys.exit(f"The step could not go on: {failure}.")
