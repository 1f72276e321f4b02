"""What the builder and the runtime tell each other, through files in the staging folder."""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal

Kind = Literal["agent", "backend", "layers"]
# "now": as the project starts. "later": inside a function. "optional": with a fallback for an ImportError.
# "missing": later, and known not to be there.
Need = Literal["now", "later", "optional", "missing"]

PLAN = "plan.json"
FINDINGS = "findings.json"
PROJECT = "project"
SITE = "site"
SITE_ARCHIVE = "site.zip"

NATIVE_HINT = "run the agent natively, with `command = [...]` under [agent]; see docs/concepts/native-agents.md"
NO_VERDICT = "a trial that gets there has no verdict"


@dataclass(frozen=True)
class Import:
    """An import of something that is not the project's own, at `place` (file:line)."""

    module: str
    names: list[str]
    place: str
    need: Need


@dataclass(frozen=True)
class Plan:
    """Paths are as the component sees them, with the project at `/`."""

    kind: Kind
    entry: str
    function: str | None
    roots: list[str]
    sources: list[str]
    # The project's other files, so that a miss can be told from a file that never was.
    absent: list[str]
    imports: list[Import]
    # The attributes that the project uses, from which an SDK's lazy resources are guessed.
    attributes: list[str]

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str) -> "Plan":
        fields = json.loads(text)
        return cls(**fields | {"imports": [Import(**item) for item in fields["imports"]]})


@dataclass
class Findings:
    """What only showed inside Wasm."""

    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    hint: str = ""


class BuildError(Exception):
    """A mistake of the user's: one line on the cause, and one on what to do."""

    def __init__(self, message: str, hint: str) -> None:
        super().__init__(message)
        self.hint = hint


def elsewhere(kind: Kind) -> str:
    """The hint for something that cannot run in Wasm."""
    return NATIVE_HINT if kind == "agent" else "backends and layers run only as components, so do without it"
