"""`/bulwark fix pr` in two halves: the agent's job packs the fixes' files, and another job commits them by the API."""

import base64
import hashlib
import json
import os
import re
import subprocess
import urllib.parse
from dataclasses import dataclass
from pathlib import Path

from integrations.courier import Failure, Project, inert, persist

BRANCH = re.compile(r"bulwark/fix-(?P<name>[a-z0-9-]{1,100})-[0-9a-f]{8}")
MAX_FILES = 200
MAX_PACKED_BYTES = 32 << 20


class Refused(Exception):
    """Its text holds nothing from the agent's job."""


def git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], check=True, stdout=subprocess.PIPE).stdout


def pack(commit: str, out: Path) -> str:
    """What `fix --apply` committed on top of `commit`, as JSON; or nothing, if it had nothing to commit."""
    listed = git("for-each-ref", "--sort=-committerdate", "--format=%(parent) %(refname:short)", "refs/heads/bulwark")
    branches = re.findall(rf"(?m)^{commit} (bulwark/fix-.+)$", listed.decode())
    if not branches:
        return ""
    changes = git("diff-tree", "-r", "-z", "--no-renames", commit, branches[0]).decode().split("\0")
    files = []
    for change, path in zip(changes[:-1:2], changes[1::2], strict=True):
        _, mode, _, blob, _ = change.split()
        files.append({"path": path, "mode": mode, "content": base64.b64encode(git("cat-file", "blob", blob)).decode()})
    # A run's name starts with its time.
    description = max(out.glob("runs/*/pull-request.md")).read_text(encoding="utf-8")
    return json.dumps({"branch": branches[0], "description": description, "files": files})


@dataclass
class File:
    path: str
    mode: str
    content: str

    def check(self, target: str) -> None:
        parts = self.path.split("/")
        is_odd = not self.path.isprintable() or "\\" in self.path or {"", ".", ".."} & set(parts)
        # As .git, .github and .gitmodules, and the short names that Windows has for them.
        if is_odd or any(re.match(r"(?i)\.git|git\w*~\d", part) for part in parts):
            raise Refused("a file is git's or GitHub's own, or its path is not plain")
        if (folder := os.path.relpath(target)) != "." and not self.path.startswith(f"{folder}/"):
            raise Refused("a file is outside the target's folder")
        if self.mode not in ("100644", "100755"):
            raise Refused("a file is a link or a submodule")
        base64.b64decode(self.content, validate=True)


@dataclass
class Fixes:
    """`local` is their branch in the agent's job."""

    local: str
    name: str
    description: str
    files: list[File]

    @classmethod
    def unpack(cls, packed: str, target: str) -> "Fixes":
        try:
            found = json.loads(packed)
            files = [File(**file) for file in found["files"]]
            if not (branch := BRANCH.fullmatch(found["branch"])):
                raise Refused("their branch is not one of Bulwark's")
            if not 0 < len(files) <= MAX_FILES:
                raise Refused(f"they must be 1 to {MAX_FILES} files")
            for file in files:
                file.check(target)
            return cls(branch[0], branch["name"], inert(found["description"]), files)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise Refused(f"they cannot be read, or take more than {MAX_PACKED_BYTES >> 20} MiB") from None

    def branch(self, commit: str) -> str:
        """Hashed again, so that one change cannot take the name of another's fixes."""
        return f"bulwark/fix-{self.name}-{hashlib.sha256(f'{commit} {self.local}'.encode()).hexdigest()[:16]}"

    def propose(self, project: Project, commit: str, into: str) -> str:
        """Gives the link to the pull request. A branch or a request that exists is left as it is."""
        branch, title = self.branch(commit), f"Harden {self.name} with the fixes that Bulwark proved"

        def store(kind: str, **body: object) -> str:
            return str(persist(lambda: project.call("POST", f"git/{kind}", body))["sha"])

        def entry(file: File) -> dict[str, str]:
            blob = store("blobs", content=file.content, encoding="base64")
            return {"path": file.path, "mode": file.mode, "type": "blob", "sha": blob}

        def push() -> None:
            try:
                project.get(f"git/ref/heads/{branch}")
            except Failure as failure:
                if failure.status != 404:
                    raise
                base = project.get(f"git/commits/{commit}")["tree"]["sha"]
                tree = store("trees", base_tree=base, tree=list(map(entry, self.files)))
                message = f"{title}\n\n`bulwark check` runs their regression tests.\n"
                made = store("commits", message=message, tree=tree, parents=[commit])
                project.call("POST", "git/refs", {"ref": f"refs/heads/{branch}", "sha": made})

        def open_request() -> str:
            head = urllib.parse.quote(f"{os.environ['GITHUB_REPOSITORY'].partition('/')[0]}:{branch}")
            for pull in project.listing(f"pulls?state=open&head={head}"):
                if (pull["head"]["ref"], pull["base"]["ref"]) == (branch, into):
                    return str(pull["html_url"])
            fields = {"head": branch, "base": into, "title": title, "body": project.fit(self.description)}
            return str(project.call("POST", "pulls", fields)["html_url"])

        persist(push)
        return persist(open_request)
