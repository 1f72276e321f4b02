"""The measures on `targets/bench`: against the peers and the native floor, two cores against one, and a long run."""

import os
import sys
from functools import partial
from pathlib import Path

import report
from process import Run, require, run
from report import Findings, Row, Side
from session import HERE, Session, edited, installed, scores, tell

# `chaos` runs as many clean trials as it runs under each fault, and a clean trial is cheaper.
# With the fault listed many times they are a small share, which is timed but not counted.
FAULT_COPIES = 20
TRIALS_PER_COPY = 500
# The floor would be done with the others' trials too soon for its clock.
FLOOR_FACTOR = 10
PEERS = {"agentproof-sim": "peer_agentproof.py", "balagan-agent": "peer_balagan.py"}
TENTH_OF_A_MILLION = 100_000
AS_IT_IS, LOCAL_MODEL = "model over HTTP", "model as a function"
# What each variant adds under [agent].
VARIANTS = {AS_IT_IS: "", LOCAL_MODEL: 'env.LOCAL_MODEL = "1"\n'}


def copy(session: Session, name: str, agent_keys: str) -> Path:
    folder = session.copy("bench", name)
    manifest = folder / "bulwark.toml"
    manifest.write_text(edited(manifest.read_text(), "[agent]\n", f"[agent]\n{agent_keys}"))
    return folder


def prepare(session: Session, name: str, agent_keys: str = "") -> Path:
    folder = copy(session, name, agent_keys)
    manifest = (folder / "bulwark.toml").read_text()
    fault = manifest[manifest.index("[[faults]]") : manifest.index("[[rules]]")]
    copies = (edited(fault, 'name = "', f'name = "{copy}-') for copy in range(FAULT_COPIES))
    (folder / "bulwark.toml").write_text(manifest.replace(fault, "".join(copies)))
    session.warm(folder)
    return folder


def faulted_trials(session: Session) -> int:
    return session.scaled(TRIALS_PER_COPY) * FAULT_COPIES


def attack(session: Session, folder: Path, jobs: int) -> Run:
    ran = session.chaos(folder, f"--jobs {jobs}", trials=session.scaled(TRIALS_PER_COPY), faults=FAULT_COPIES, code=1)
    passed = sum(fault["passed"] for fault in ran.json["faults"])
    require(passed == 0, f"{passed} faulted trials passed, and none should")
    return ran


def own_rate(session: Session, folder: Path) -> float:
    return faulted_trials(session) / attack(session, folder, jobs=1).cpu_s


def peer_rate(session: Session, command: list[str | Path], trials: int) -> float:
    """A peer takes a number of trials, and times them itself, without its start-up."""
    timing, name = run([*command, str(trials)], session.scratch).json, Path(command[-1]).name
    require(timing["failed"] == trials, f"{name}: {timing['failed']} of {trials} trials failed, and all should")
    require(timing["cpu_s"] > 0, f"{name}: {trials} trials are too few to time")
    return trials / float(timing["cpu_s"])


def peers(session: Session) -> Findings:
    versions = installed(HERE / "requirements.txt", *PEERS)
    trials, floor = faulted_trials(session), session.program.with_name("bench-floor")
    others = {}
    for name, script in PEERS.items():
        require((session.peers / script).is_file(), f"there is no {script} in {session.peers}")
        others[name] = partial(peer_rate, session, [sys.executable, "-B", session.peers / script], trials)
    refused = None
    if os.access(floor, os.X_OK):
        others["native floor"] = partial(peer_rate, session, [floor], trials * FLOOR_FACTOR)
    else:
        refused = f"there is no native floor at {floor}; build it with `cargo build --profile dist -p bench-floor`"
    ours = {name: partial(own_rate, session, prepare(session, name, keys)) for name, keys in VARIANTS.items()}
    entrants = ours | others
    rates = dict(zip(entrants, session.interleave(*entrants.values()), strict=True))
    rows = [
        Row(
            "trials per CPU-second",
            Side(f"Bulwark, {variant}", rates[variant]),
            Side(other, rates[other]),
            at_least=3 if (variant, other) == (AS_IT_IS, "agentproof-sim") else None,
        )
        for other in others
        for variant in ours
    ]
    method = (
        f"{trials:,} faulted trials of `targets/bench`, in one job. Bulwark's start-up and clean trials are timed "
        "but not counted. The others time themselves, without start-up. The peers' model is a function."
    )
    return Findings(rows, method, versions, refused)


def cores(session: Session) -> Findings:
    require(report.cores() >= 2, "this machine has one core")
    folder = prepare(session, "cores")
    one, two = session.interleave(*(partial(attack, session, folder, jobs) for jobs in (1, 2)))
    digests = {ran.json["digest"] for ran in one + two}
    require(len(digests) == 1 and None not in digests, f"the runs do not share one digest: {digests}")
    row = Row(
        "wall time, s",
        Side("one job", [ran.wall_s for ran in one]),
        Side("two jobs", [ran.wall_s for ran in two]),
        at_least=1.8,
    )
    return Findings([row], f"{faulted_trials(session):,} faulted trials of `targets/bench`, with equal digests.")


def long_run(session: Session, folder: Path, trials: int) -> Run:
    tell(f"  {2 * trials:,} trials")
    ran = session.chaos(folder, trials=trials, faults=1, code=1)
    fault = ran.json["faults"][0]
    # A few random seeds in 100,000 happen to read as aimed at a call that is never made, so nothing strikes them.
    require(fault["fired"] >= 0.999 * trials, f"the fault struck only {fault['fired']} of {trials} trials")
    require(fault["passed"] == trials - fault["fired"], "a struck trial passed, and none should")
    # A child's peak starts from that of the process that spawned it.
    own_mib = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    require(ran.peak_mib > own_mib, f"the run's peak memory is hidden by this script's {own_mib:.0f} MiB")
    return ran


def million(session: Session) -> Findings:
    folder = copy(session, "million", VARIANTS[LOCAL_MODEL])
    session.warm(folder)
    total = 2 * max(20, session.scaled(TENTH_OF_A_MILLION // 2))
    short, long = long_run(session, folder, total // 2), long_run(session, folder, total * 5)
    many, few = f"{10 * total:,} trials", f"{total:,} trials"
    rows = [
        Row("wall time, s", Side(many, [long.wall_s]), Side(few, [short.wall_s]), at_most=11),
        Row("peak memory, MiB", Side(many, [long.peak_mib]), Side(few, [short.peak_mib]), at_most=1.2),
    ]
    distinct = sum(score["distinct_traces"] for score in scores(long.json))
    method = (
        "`targets/bench` with its model as a function, on all cores, half clean and half faulted, in one round. "
        f"The longer run had about {distinct:,} distinct traces."
    )
    return Findings(rows, method)
