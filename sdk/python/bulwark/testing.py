"""Runs Bulwark from a test, and fails the test with the command that replays each failure."""

import json
import shlex
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from bulwark._program import BROKE, BulwarkError, StrPath, flag, listed, program, require_verdict

__all__ = ["BulwarkError", "assert_survives"]


def assert_survives(
    target: StrPath = ".",
    *,
    faults: str | Iterable[str] = (),
    packs: StrPath | Iterable[StrPath] = (),
    trials: int | None = None,
    seed: int | None = None,
    build: bool = False,
    args: str | Iterable[str] = (),
) -> dict[str, Any]:
    """Runs `bulwark chaos`, and returns its scorecard if every rule held.

    Args:
        target: A folder with a bulwark.toml, or the name of a built-in target.
        faults: Use only these, in place of all that usually run.
        packs: As `--pack`.
        build: First build any component that is older than its source.
        args: Further flags of `chaos`, such as `--game-day`.

    Raises:
        AssertionError: A rule broke, or a fault never fired.
        BulwarkError: There is no verdict.
    """
    __tracebackhide__ = True
    shared = [*flag("--target", [_anchored(target)]), *flag("--pack", map(_anchored, listed(packs)))]
    own = [*flag("--fault", listed(faults)), *flag("--trials", [trials]), *flag("--seed", [seed])]
    own += shlex.split(args) if isinstance(args, str) else args
    # A failure replays from its seed, so the run's folder is not worth keeping.
    with tempfile.TemporaryDirectory(prefix="bulwark-") as out:
        command = [program(), "chaos", "--json", f"--out={out}", *shared, *own, *(["--build"] if build else [])]
        ran = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace")
    require_verdict(ran.returncode, ran.stderr)
    scorecard: dict[str, Any] = json.loads(ran.stdout)
    if ran.returncode == BROKE:
        raise AssertionError("\n".join(_explain(scorecard, shared)))
    return scorecard


def _anchored(path: StrPath) -> str:
    """Absolute, unless it names something built in, so that the replay command works from any folder."""
    return str(Path(path).absolute() if Path(path).exists() else path)


def _explain(scorecard: dict[str, Any], shared: list[str]) -> Iterator[str]:
    yield f"{scorecard['target']} did not survive:"
    for score in [scorecard["baseline"], *scorecard["faults"]]:
        name = score.get("name")
        if score["failures"]:
            failed = score["trials"] - score["passed"] - score["gaps"]
            first = score["failures"][0]
            replay = ["bulwark", "replay", *shared, *flag("--fault", [name]), "--seed", str(first["seed"])]
            yield f"  {name or 'with no fault'}: {failed} of {score['trials']} trials failed"
            yield from (f"    broke   {broken['rule']}" for broken in score["rules_broken"])
            yield from ([f"    cause   {first['cause']}"] if first.get("cause") else [])
            yield f"    replay  {shlex.join(replay)}"
        elif name and not score["fired"] and not score["implied"]:
            yield f"  {name}: it never fired, so its trials show nothing"
