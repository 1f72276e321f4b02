"""Posts the reports that a run of the Action left as artifacts. Where they go is for GitHub's event to say."""

import json
import os
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[3]))

from integrations.courier import Failure, Project, inert, notify, text_of

KEY = re.compile(r"(gate|check)-[a-z0-9-]{1,90}")
MAX_REPORTS = 50


def main() -> int:
    if os.environ["GITHUB_EVENT_NAME"] != "workflow_run":
        sys.exit("This action runs only under workflow_run, which a change cannot edit. Copy bulwark-report.yml.")
    run = json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())["workflow_run"]
    here = run["repository"]["id"]
    # Or anybody could make this account post.
    if (run["head_repository"] or {}).get("id") != here:
        print("The run is of a fork, so its report is only in its summary.")
        return 0

    project, folder = Project.on_github(os.environ["INPUT_TOKEN"]), Path(os.environ["RUNNER_TEMP"], "bulwark-reports")
    # The event also lists requests from this branch into other repositories.
    numbers = {str(pull["number"]) for pull in run["pull_requests"] if pull["base"]["repo"]["id"] == here}
    heading = f"On {run['head_sha']}, [the run]({run['html_url']}) ended in `{run['conclusion']}`.\n\n"
    reports = sorted(file for file in folder.glob("*.md") if KEY.fullmatch(file.stem))
    troubles = [f"only {MAX_REPORTS} reports of a run are posted"] if len(reports) > MAX_REPORTS else []
    for report in reports[:MAX_REPORTS]:
        notify(text_of(report.with_suffix(".chat")))
        if (number := text_of(report.with_suffix(".request")).strip()) not in numbers:
            continue
        try:
            # A slow run of an earlier commit must not replace a later one's report.
            if project.get(f"pulls/{number}")["head"]["sha"] == run["head_sha"]:
                project.keep_comment(int(number), report.stem, heading + inert(text_of(report)))
        except Failure as failure:
            troubles.append(f"{report.stem} was not posted: {failure}. The job needs `pull-requests: write`")
    for trouble in troubles:
        print(f"::error title=Bulwark::{trouble}.")
    return 1 if troubles else 0


if __name__ == "__main__":
    sys.exit(main())
