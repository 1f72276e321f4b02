"""The stand-ins of `mock_hosts.py`, with the calls that only the CI templates make."""

import base64
import os
import subprocess
import tempfile
from urllib.parse import unquote

from support import mock_hosts
from support.mock_hosts import Reply


class GitHub(mock_hosts.GitHub):
    """Adds the Git database, on the bare repository `remote`."""

    def route(self, request, routes):
        ours = f"/repos/{self.PROJECT}/git"
        if request.method != "GET" and ours in request.path:
            _, permissions = self.tokens[request.headers["authorization"].split()[1]]
            if permissions.get("contents") != "write":
                return self.FORBIDDEN
        more = {
            f"GET {ours}/ref/heads/(.+)": self.get_branch,
            rf"GET {ours}/commits/(\w+)": lambda _, sha: Reply(200, {"tree": {"sha": self.resolve(f"{sha}^{{tree}}")}}),
            f"POST {ours}/blobs": self.post_blob,
            f"POST {ours}/trees": self.post_tree,
            f"POST {ours}/commits": self.post_commit,
            f"POST {ours}/refs": self.post_ref,
        }
        return super().route(request, routes | more)

    def git(self, *arguments, given=b"", **env):
        ran = subprocess.run(
            ["git", "-C", self.remote, *arguments], input=given, env=os.environ | env, capture_output=True
        )
        if ran.returncode:
            raise Reply(422, {"message": ran.stderr.decode(), "status": "422"})
        return ran.stdout.decode().strip()

    def resolve(self, name):
        return self.git("rev-parse", "--verify", name)

    def get_branch(self, _, name):
        return Reply(200, {"object": {"sha": self.resolve(name)}}) if self.has_branch(name) else self.NOT_FOUND

    def post_blob(self, request):
        fields = request.fields()
        content = base64.b64decode(fields["content"]) if fields["encoding"] == "base64" else fields["content"].encode()
        return Reply(201, {"sha": self.git("hash-object", "-w", "--stdin", given=content)})

    def post_tree(self, request):
        fields = request.fields()
        entries = "".join("{mode} {type} {sha}\t{path}\0".format_map(entry) for entry in fields["tree"])
        with tempfile.TemporaryDirectory() as folder:
            index = {"GIT_INDEX_FILE": f"{folder}/index"}
            self.git("read-tree", fields["base_tree"], **index)
            self.git("update-index", "-z", "--index-info", given=entries.encode(), **index)
            return Reply(201, {"sha": self.git("write-tree", **index)})

    def post_commit(self, request):
        fields, author = request.fields(), ["-c", f"user.name={request.author}", "-c", "user.email=bot@example.com"]
        parents = [word for parent in fields["parents"] for word in ("-p", parent)]
        return Reply(201, {"sha": self.git(*author, "commit-tree", *parents, "-m", fields["message"], fields["tree"])})

    def post_ref(self, request):
        self.git("update-ref", request.fields()["ref"], request.fields()["sha"], "")
        return Reply(201, request.fields())


class GitLab(mock_hosts.GitLab):
    """Adds pipelines, their jobs and their artifacts."""

    def __init__(self):
        self.jobs = []
        super().__init__()

    def add_pull(self, *arguments):
        pull = super().add_pull(*arguments)
        pull["head_pipeline"] = None
        return pull

    def add_pipeline(self, commit, files, status="success", pull=0):
        """One with a job `bulwark`, whose artifacts are `files`, by path."""
        pipeline = self.pulls[pull]["head_pipeline"] = {"id": next(self.ids), "sha": commit}
        job = {"id": next(self.ids), "name": "bulwark", "status": status, "pipeline": pipeline}
        job["web_url"] = f"{self.origin}/{self.PROJECT}/-/jobs/{job['id']}"
        job["artifacts"] = [{"file_type": kind} for kind in ["trace", *(["archive", "junit"] if files else [])]]
        self.jobs.append(job | {"files": files})

    def route(self, request, routes):
        ours = "/projects/[^/]+"
        more = {
            f"GET {ours}": lambda _: Reply(200, {"id": int(self.PROJECT_ID)}),
            rf"GET {ours}/merge_requests/(\d+)": lambda _, number: Reply(200, self.find(self.pulls, "iid", number)),
            rf"GET {ours}/pipelines/(\d+)/jobs": self.list_jobs,
            rf"GET {ours}/jobs/(\d+)/artifacts/(.+)": self.get_artifact,
        }
        return super().route(request, routes | more)

    def list_jobs(self, request, pipeline):
        return self.listing(request, [job for job in self.jobs if job["pipeline"]["id"] == int(pipeline)])

    def get_artifact(self, _, job, path):
        files = self.find(self.jobs, "id", job)["files"]
        return Reply(200, files[unquote(path)]) if unquote(path) in files else self.NOT_FOUND
