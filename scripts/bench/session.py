"""What the measures share: the program, the sizes, a scratch folder, and the checks on a scorecard."""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TypeVar

from process import Json, Refusal, Run, require, run

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parents[1]
TARGETS = REPOSITORY / "targets"
GENERATED = shutil.ignore_patterns(".bulwark", "__pycache__", "build", "node_modules", "package-lock.json", "target")

Result = TypeVar("Result")


def tell(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Session:
    program: Path
    peers: Path
    release: Path | None
    """An earlier release's program, to compare with."""
    rounds: int
    scale: float
    scratch: Path

    def scaled(self, size: int) -> int:
        return max(1, round(size * self.scale))

    def copy(self, target: str, name: str) -> Path:
        return Path(shutil.copytree(TARGETS / target, self.scratch / name, ignore=GENERATED))

    def bulwark(self, folder: Path, arguments: str, *, code: int) -> Run:
        return run([self.program, *arguments.split(), "--json", "--out", self.scratch / "out"], folder, code=code)

    def warm(self, folder: Path) -> None:
        """Fills the compilation cache, since loading a target compiles all of it."""
        self.bulwark(folder, "replay --seed 1 --compiler cranelift", code=0)

    def chaos(self, folder: Path, options: str = "", *, trials: int, faults: int, code: int) -> Run:
        """Refuses a run that lacks any of its trials, or whose baseline is not clean."""
        ran = self.bulwark(folder, f"chaos --trials {trials} {options}", code=code)
        counts = [score["trials"] for score in scores(ran.json)]
        require(counts == [trials] * (1 + faults), f"expected {1 + faults} times {trials} trials, but {counts} ran")
        require(ran.json["baseline"]["passed"] == trials, "a clean trial failed")
        require(not any(score["gaps"] for score in scores(ran.json)), "a trial met a gap")
        return ran

    def interleave(self, *entrants: Callable[[], Result]) -> list[list[Result]]:
        """Each entrant's results. A round runs them all in turn, so that a busy spell weighs on all of them."""
        results: list[list[Result]] = [[] for _ in entrants]
        for number in range(self.rounds):
            tell(f"  round {number + 1} of {self.rounds}")
            for kept, entrant in zip(results, entrants, strict=True):
                kept.append(entrant())
        return results


def scores(scorecard: Json) -> list[Json]:
    return [scorecard["baseline"], *scorecard["faults"]]


def edited(text: str, old: str, new: str) -> str:
    """Refuses to go on with a target that has changed under the benchmark."""
    require(old in text, f"the target no longer holds {old!r}")
    return text.replace(old, new)


def installed(requirements: Path, *packages: str) -> dict[str, str]:
    """Each package's version."""
    try:
        return {package: metadata.version(package) for package in packages}
    except metadata.PackageNotFoundError as error:
        raise Refusal(f"{error.name} is not installed\nhint: pip install -r {requirements}") from None
