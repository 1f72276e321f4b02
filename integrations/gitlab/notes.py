"""Keeps the reports in the latest pipeline of each open merge request as notes. It keeps no state but those."""

import os
import re
import sys
import urllib.parse
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from integrations.courier import Failure, Project, inert, marker, notify, persist

MAX_REPORTS = 50


def artifact(project: Project, job: Any, name: str) -> str:
    try:
        found = persist(lambda: project.raw("GET", f"jobs/{job['id']}/artifacts/.bulwark/reports/{name}"))
    except Failure as failure:
        if failure.status == 404:
            return ""
        raise
    return found.decode(errors="replace")


def post_reports(project: Project, number: int) -> None:
    request = project.get(f"merge_requests/{number}")
    pipeline = request["head_pipeline"]
    # Not for a fork, or anybody could make this account post.
    if request["source_project_id"] != request["project_id"] or not pipeline:
        return
    posted: set[str] = set()
    for job in project.listing(f"pipelines/{pipeline['id']}/jobs"):
        kinds = {file["file_type"] for file in job.get("artifacts") or []}
        key = "job-" + re.sub(r"[^a-z0-9]+", "-", job["name"].lower()).strip("-")[:90]
        if job["status"] not in ("success", "failed") or not {"archive", "junit"} <= kinds or key in posted:
            continue
        if not (report := artifact(project, job, "report.md")):
            continue
        if len(posted) == MAX_REPORTS:
            raise Failure(f"only {MAX_REPORTS} reports of a pipeline are posted")
        posted.add(key)
        heading = f"On {pipeline['sha']}, [the job]({job['web_url']}) ended in `{job['status']}`."
        note = project.find_comment(number, key)
        if not note or not note["body"].startswith(marker(key) + heading):
            summary = artifact(project, job, "chat.txt")
            project.keep_comment(number, key, f"{heading}\n\n{inert(report)}")
            notify(summary)
            print(f"Posted the report of {job['web_url']}")


def sweep(project: Project) -> list[str]:
    """Gives what went wrong. One request's trouble does not hold up the others."""
    if str(project.get("")["id"]) == os.environ["CI_PROJECT_ID"]:
        return ["its merge requests could reach the token. Run this pipeline in a project of its own"]
    troubles = []
    for request in project.listing("merge_requests?state=opened"):
        try:
            post_reports(project, request["iid"])
        except Failure as failure:
            troubles.append(f"!{request['iid']}: {failure}")
    return troubles


def main() -> int:
    names, token = os.environ.get("BULWARK_PROJECTS", "").split(), os.environ.get("GITLAB_TOKEN", "").strip()
    if not names or not token:
        print("Set BULWARK_PROJECTS and GITLAB_TOKEN.", file=sys.stderr)
        return 2
    code = 0
    for name in names:
        path = f"/projects/{urllib.parse.quote(name, safe='')}"
        try:
            troubles = sweep(Project(False, os.environ["CI_API_V4_URL"], path, token))
        except Failure as failure:
            troubles = [f"{failure}. The token needs the `api` scope and the Reporter role there"]
        for trouble in troubles:
            print(f"{name}: {trouble}.", file=sys.stderr)
            code = 1
    return code


if __name__ == "__main__":
    sys.exit(main())
