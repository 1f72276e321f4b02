"""Spreads `bulwark chaos` over a Ray cluster, and merges the shards into the scorecard that one machine gives.

python -m bulwark.cluster --address HOST:PORT -- --target refundbot --trials 30000
"""

import argparse
import contextlib
import importlib
import json
import logging
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from bulwark import _parcel, _program, _shard
from bulwark._parcel import Parcel
from bulwark._program import FAILED, BulwarkError, StrPath, flag, listed, program, require_verdict

__all__ = ["BulwarkError", "chaos"]

_MAX_SHARDS = 10_000
_RETRIES = 3
# Several, so that a lost shard costs little and a slow node holds nobody up.
_SHARDS_PER_CPU = 4
# Every shard also runs up to 512 clean trials that it does not count.
_WORTHWHILE_TRIALS = 1_000
_PROGRESS_EVERY_S = 20
_CONNECT_TIMEOUT_S = 20
_NAMES_SHOWN = 10
_INTERRUPTED = 130


def chaos(
    target: StrPath = ".",
    *,
    address: str = "auto",
    shards: int | None = None,
    trials: int | None = None,
    seed: int | None = None,
    faults: str | Iterable[str] = (),
    packs: StrPath | Iterable[StrPath] = (),
    in_place: bool = False,
    args: str | Iterable[str] = (),
) -> dict[str, Any]:
    """Runs `bulwark chaos` on a Ray cluster, saves the run, and returns its scorecard, whether or not a rule broke.

    Args:
        target: A folder with a bulwark.toml, or the name of a built-in target.
        address: Of a running cluster. It is not used if `ray.init` has been called.
        shards: By default one to four for each of the cluster's CPUs, as `trials` allows.
        faults: Use only these, in place of all that usually run.
        packs: As `--pack`.
        in_place: Send no files, since every node has them, and this working folder, at the same paths.
        args: Further flags of `chaos`, such as `--game-day`, `--build` or `--out`.

    Raises:
        BulwarkError: There is no verdict.
    """
    flags = [*flag("--target", [target]), *flag("--pack", listed(packs)), *flag("--fault", listed(faults))]
    flags += [*flag("--trials", [trials]), *flag("--seed", [seed]), "--json"]
    flags += shlex.split(args) if isinstance(args, str) else args
    with _merge_command(flags, address, shards, in_place) as merge:
        scorecard: dict[str, Any] = json.loads(_run_here(merge))
    return scorecard


class _ChaosFlags(argparse.ArgumentParser):
    """The flags of `chaos` that the driver acts on. The shards judge the rest."""

    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        self.add_argument("--target", default=".")
        self.add_argument("--pack", "--playbook", action="append", default=[])
        self.add_argument("--out")
        self.add_argument("--json", action="store_true")
        self.add_argument("--jobs", type=int, default=1)
        self.add_argument("--trials", type=int)
        self.add_argument("--build", "--as-built", action="store_true")
        self.add_argument("--shard")
        self.add_argument("--help", "-h", action="store_true")

    def error(self, message: str) -> NoReturn:
        raise BulwarkError(message)


@contextlib.contextmanager
def _merge_command(flags: list[str], address: str, shards: int | None, in_place: bool) -> Iterator[list[str]]:
    """Runs every shard, and gives the command that merges their files while those last."""
    known, rest = _ChaosFlags().parse_known_args(flags)
    _check(known, shards)
    freshness = [word for word in flags if word in ("--build", "--as-built")]
    _run_here([program(), "rules", "--json", "--trials=0", *_naming(known.target, known.pack), *freshness])
    files, named = _gather(known.target, known.pack, in_place)
    rest += [*named, f"--jobs={known.jobs}", *flag("--trials", [known.trials])]
    # `rules` has judged staleness, which a node cannot if a component's sources are among what is not sent.
    if not in_place or "--as-built" in freshness:
        rest.append("--as-built")
    with tempfile.TemporaryDirectory(prefix="bulwark-") as folder:
        with _connected(address):
            count = shards or _default_shards(known.jobs, known.trials)
            outputs = [Path(folder, f"{index}.json") for index in range(1, count + 1)]
            _run_shards(rest, files, known.jobs, outputs)
        json_flag = ["--json"] if known.json else []
        yield [program(), "merge", *json_flag, *flag("--out", [known.out]), *map(str, outputs)]


def _check(known: argparse.Namespace, shards: int | None) -> None:
    if known.help:
        raise BulwarkError("`bulwark chaos --help` lists the flags of chaos")
    if known.shard is not None:
        raise BulwarkError("the driver sets `--shard` itself\nhint: give the count as `--shards N`, before the `--`")
    if shards is not None and not 1 <= shards <= _MAX_SHARDS:
        raise BulwarkError(f"`--shards` must be from 1 to {_MAX_SHARDS:,}")
    if known.jobs < 1:
        raise BulwarkError("`--jobs` must be at least 1")


def _ray() -> Any:
    """By name, so that type checkers need no Ray either."""
    try:
        return importlib.import_module("ray")
    except ModuleNotFoundError:
        hint = "hint: `pip install ray`, in the version that the cluster runs"
        raise BulwarkError(f"Ray is not installed\n{hint}") from None


def _naming(target: str, packs: Iterable[str]) -> list[str]:
    return [f"--target={target}", *(f"--pack={pack}" for pack in packs)]


def _run_here(command: list[str]) -> str:
    ran = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace")
    require_verdict(ran.returncode, ran.stderr)
    sys.stderr.write(ran.stderr)
    return ran.stdout


def _gather(target: str, packs: list[str], in_place: bool) -> tuple[Parcel | str, list[str]]:
    """What a node works in, and the flags that name the target and the packs there."""
    if in_place:
        return str(Path.cwd()), _naming(target, packs)
    parcel = Parcel()
    try:
        named = _naming(parcel.add_target(target), [parcel.add_pack(pack) for pack in packs])
    except OSError as error:
        raise BulwarkError(f"cannot read {error.filename}, to send it to the nodes: {error.strerror}") from None
    if parcel.files:
        _say(f"sending {len(parcel.files):,} files, {parcel.size_bytes / (1 << 20):.1f} MiB")
    if left_out := sorted(parcel.left_out):
        more = f", and {len(left_out) - _NAMES_SHOWN:,} more" if len(left_out) > _NAMES_SHOWN else ""
        _say(f"not sending {', '.join(left_out[:_NAMES_SHOWN])}{more}")
    return parcel, named


@contextlib.contextmanager
def _connected(address: str) -> Iterator[None]:
    ray = _ray()
    if ray.is_initialized():
        yield
        return
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    host, _, port = address.rpartition(":")
    try:
        if port.isdecimal() and "://" not in host:
            # Ray would keep trying a wrong address for minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        hint = "hint: `--address` takes the address of a running cluster, as `ray start --head` prints it"
        raise BulwarkError(f"cannot join the Ray cluster at `{address}`: {error}\n{hint}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _default_shards(jobs: int, trials: int | None) -> int:
    ray = _ray()
    slots = sum(int(node["Resources"].get("CPU", 0)) // jobs for node in ray.nodes() if node["Alive"])
    if not slots:
        hint = "hint: lower `--jobs`, or give `--shards N` to wait for nodes to join"
        raise BulwarkError(f"no node of the cluster has the CPUs for `--jobs {jobs}`\n{hint}")
    each = min(max((trials or 0) // (slots * _WORTHWHILE_TRIALS), 1), _SHARDS_PER_CPU)
    return max(min(slots * each, trials or _MAX_SHARDS, _MAX_SHARDS), 1)


def _run_shards(flags: list[str], files: Parcel | str, jobs: int, outputs: list[Path]) -> None:
    ray = _ray()
    for module in _parcel, _program, _shard:
        ray.cloudpickle.register_pickle_by_value(module)
    task = ray.remote(num_cpus=jobs, max_retries=_RETRIES, retry_exceptions=[ChildProcessError])(_shard.run)
    count, stored = len(outputs), ray.put(files)
    pending: dict[Any, int] = {}
    said: set[str] = set()
    try:
        for index in range(1, count + 1):
            pending[task.remote([*flags, f"--shard={index}/{count}"], stored)] = index
        _say(f"0 of {count} shards done")
        while pending:
            ready, _ = ray.wait(list(pending), timeout=_PROGRESS_EVERY_S)
            for reference in ready:
                index = pending.pop(reference)
                outputs[index - 1].write_bytes(_collect(reference, f"shard {index}/{count}", said))
            _say(f"{count - len(pending)} of {count} shards done")
    finally:
        # Last first, or a waiting shard would start in the place of each that is stopped.
        for reference in reversed(pending):
            ray.cancel(reference, force=True)


def _collect(reference: Any, shard: str, said: set[str]) -> bytes:
    ray = _ray()
    try:
        result: tuple[str, int, bytes, str] = ray.get(reference)
    except ray.exceptions.RayError as error:
        raise BulwarkError(f"{shard} did not finish: {getattr(error, 'cause', error)}", FAILED) from None
    node, exit_code, stdout, stderr = result
    # A node's view of staleness is wrong if a source was not sent, and old news otherwise.
    lines = [line for line in stderr.splitlines() if not (line.startswith("warning:") and " is stale: " in line)]
    try:
        require_verdict(exit_code, "\n".join(lines))
    except BulwarkError as error:
        raise BulwarkError(f"{error}\nin {shard}, on {node}", error.exit_code) from None
    for line in lines:
        if line.startswith("warning:") and line not in said:
            said.add(line)
            _say(line)
        elif line.startswith("note:"):  # Such as what live calls cost.
            _say(f"{line} ({shard})")
    return stdout


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bulwark.cluster",
        description="Runs `bulwark chaos` on a Ray cluster. Stdout and the exit code are those of `bulwark merge`.",
        allow_abbrev=False,
    )
    parser.add_argument("--address", default="auto", help="of a running cluster (default: RAY_ADDRESS, or one here)")
    parser.add_argument("--shards", type=int, metavar="N", help="default: one to four for each CPU")
    parser.add_argument("--in-place", action="store_true", help="send no files: the nodes have them at the same paths")
    parser.add_argument("flags", nargs="*", metavar="-- FLAG", help="those of `bulwark chaos`")
    own = parser.parse_args()
    try:
        # Ray prints some of its news on stdout.
        with (
            contextlib.redirect_stdout(sys.stderr),
            _merge_command(own.flags, own.address, own.shards, own.in_place) as merge,
        ):
            exit_code = subprocess.run(merge, stdin=subprocess.DEVNULL).returncode
        return FAILED if exit_code < 0 else exit_code
    except BulwarkError as error:
        _say(str(error) if any(line.startswith("error:") for line in str(error).splitlines()) else f"error: {error}")
        return error.exit_code
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception:
        # Python's own exit code, 1, would say that a rule broke.
        traceback.print_exc()
        return FAILED


if __name__ == "__main__":
    sys.exit(_main())
