"""What a measure finds, and the table of it."""

import os
import platform
import re
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from process import Json


@dataclass(frozen=True)
class Side:
    name: str
    values: list[float]
    """One for each round."""

    def __str__(self) -> str:
        return f"{self.name}: {number(statistics.median(self.values))}"


@dataclass(frozen=True)
class Row:
    """The ratio of `first` to `second`, round by round. Without `second`, a figure alone."""

    what: str
    first: Side
    second: Side | None = None
    at_least: float | None = None
    at_most: float | None = None

    @property
    def ratio(self) -> dict[str, float] | None:
        if self.second is None:
            return None
        ratios = [first / second for first, second in zip(self.first.values, self.second.values, strict=True)]
        return {"median": statistics.median(ratios), "min": min(ratios), "max": max(ratios)}

    @property
    def met(self) -> bool | None:
        if self.ratio and self.at_least is not None:
            return self.ratio["median"] >= self.at_least
        if self.ratio and self.at_most is not None:
            return self.ratio["median"] <= self.at_most
        return None


@dataclass
class Findings:
    rows: list[Row] = field(default_factory=list)
    method: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    refused: str | None = None
    """Why some or all of the rows are missing."""


@dataclass(frozen=True)
class Report:
    measures: dict[str, Findings]
    bulwark: str
    rounds: int
    scale: float
    load: float
    """The machine's load average before the first run."""

    def verdict(self, row: Row) -> str | None:
        if row.met is None:
            return None
        return "scaled" if self.scale < 1 else "met" if row.met else "missed"

    def versions(self) -> dict[str, str]:
        versions = {"bulwark": self.bulwark, "Python": platform.python_version()}
        for findings in self.measures.values():
            versions |= findings.versions
        return versions

    def json(self) -> Json:
        measures = {
            name: {
                "rows": [asdict(row) | {"ratio": row.ratio, "verdict": self.verdict(row)} for row in findings.rows],
                "method": findings.method,
                "refused": findings.refused,
            }
            for name, findings in self.measures.items()
        }
        settings = {"rounds": self.rounds, "scale": self.scale, "load": self.load}
        return {"schema": 1, **settings, "hardware": hardware(), "versions": self.versions(), "measures": measures}

    def markdown(self) -> str:
        lines = []
        if self.scale < 1:
            lines += [f"**A scaled run ({self.scale:g}) is not the measure.** It shows that the benchmark works.", ""]
        lines += [cells(["Measure", "A", "B", "A / B", "Target", "Result"]), "|---" * 6 + "|"]
        for name, findings in self.measures.items():
            lines += (self.line(name, row) for row in findings.rows)
        lines += ["", "Figures are medians of the rounds, with the range of the rounds' ratios in brackets.", ""]
        for name, findings in self.measures.items():
            if findings.method:
                lines.append(f"- `{name}`: {findings.method}")
            if findings.refused:
                lines.append(f"- `{name}` **refused**: {findings.refused.splitlines()[0]}")
        versions = ", ".join(f"{name} {version}" for name, version in self.versions().items())
        machine = f"Hardware: {hardware()}. Load at the start: {self.load:.2f}. Rounds: {self.rounds}."
        return "\n".join([*lines, "", machine, "", f"Versions: {versions}."])

    def line(self, measure: str, row: Row) -> str:
        ratio = number(row.ratio["median"]) if row.ratio else ""
        if row.ratio and len(row.first.values) > 1:
            ratio += f" ({number(row.ratio['min'])} to {number(row.ratio['max'])})"
        target = f"at least {row.at_least:g}" if row.at_least else f"at most {row.at_most:g}" if row.at_most else ""
        return cells([f"`{measure}`: {row.what}", row.first, row.second, ratio, target, self.verdict(row)])


def cells(values: Iterable[object]) -> str:
    return "| " + " | ".join(str(value or "") for value in values) + " |"


def number(value: float) -> str:
    """At least three significant digits."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def cores() -> int:
    return len(os.sched_getaffinity(0))


def hardware() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    processor = model[1] if model else platform.machine()
    return f"{cores()} cores of {processor}, {memory_gib:.1f} GiB, Linux {platform.release()}"
