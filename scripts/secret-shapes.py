"""Writes host/redact/src/gitleaks.tsv from a checkout of Gitleaks: python3 scripts/secret-shapes.py FOLDER

It takes the rules that know a key by its own prefix. The others go by a name nearby, which Bulwark reads itself.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

OUTPUT = Path(__file__).parent.parent / "host/redact/src/gitleaks.tsv"
# Each rule that goes by a name has this between the name and the value.
ASSIGNMENT = "(?:=|>|:{1,3}="
# Gitleaks ends a key at a quote or a space. In prose a comma or a bracket ends one too.
THEIR_END, OUR_END = r"""(?:[\x60'"\s;]|\\[nr]|$)""", r"(?:[^\w-]|$)"
# These match ids, commit hashes, code or a whole URL, which scrubbing must leave alone.
TOO_WIDE = {
    "clickhouse-cloud-api-secret-key",
    "curl-auth-header",
    "curl-auth-user",
    "flutterwave-public-key",
    "gitlab-session-cookie",
    "jwt-base64",
    "microsoft-teams-webhook",
    "slack-webhook-url",
    "sourcegraph-access-token",
    "twilio-api-key",
    "vault-service-token",
}


def main(checkout: Path) -> None:
    commit = subprocess.check_output(["git", "-C", checkout, "rev-parse", "HEAD"], text=True).strip()
    notice = (
        f"Rules of Gitleaks, github.com/gitleaks/gitleaks, at {commit}. scripts/secret-shapes.py writes this file.\n\n"
    )
    lines = [f"# {line}".rstrip() for line in (notice + (checkout / "LICENSE").read_text()).splitlines()]
    for rule in tomllib.loads((checkout / "config/gitleaks.toml").read_text())["rules"]:
        if "path" not in rule and rule["id"] not in TOO_WIDE and ASSIGNMENT not in rule["regex"]:
            pattern = rule["regex"].replace(THEIR_END, OUR_END)
            lines.append("\t".join([rule["id"], " ".join(rule["keywords"]), pattern]))
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
