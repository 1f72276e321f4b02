"""The Ray driver, on a cluster of two nodes that listens on loopback."""

import contextlib
import json
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from support.project import REPOSITORY, Project

pytestmark = pytest.mark.slow

PATIENCE_S = 120
SDK = str(REPOSITORY / "sdk/python")
PACK = """
[[faults]]
name = "slow-lookup"
on = "lookup"
steps = [{ do = "delay", ms = 10 }, { do = "forward" }]
"""


def wait_until(holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Node:
    """Its `bulwark` is a script that notes each start, does what a test asks, and becomes the real program."""

    def __init__(self, cluster: Any, folder: Path, **options: Any) -> None:
        self.folder, self.script, self.log = folder, folder / "bulwark-here", folder / "starts"
        self.scratch = folder / "tmp"
        self.scratch.mkdir()
        # A node must do without the SDK.
        (folder / "bulwark.py").write_text("raise ImportError('the SDK is not on this node')")
        own = {"BULWARK_BIN": self.script, "PYTHONPATH": folder, "TMPDIR": self.scratch}
        with pytest.MonkeyPatch.context() as patch:
            for name, value in own.items():
                patch.setenv(name, str(value))
            self.ray = cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False, **options)

    def reset(self, first: str = "") -> None:
        self.log.write_text("")
        note = f'echo "$$ $*" >> {shlex.quote(str(self.log))}'
        self.script.write_text(f'#!/bin/sh\n{note}\n{first}\nexec bulwark "$@"\n')
        self.script.chmod(0o755)

    def follow(self, other: "Node", then: str = "") -> None:
        """Leaves work for the other node, by waiting until it has some."""
        self.reset(f"until [ -s {shlex.quote(str(other.log))} ]; do sleep 0.05; done\n{then}")

    @contextlib.contextmanager
    def jammed(self) -> Iterator[None]:
        """A shard runs here but cannot end, since its stdout is a full pipe."""
        os.mkfifo(pipe := self.folder / "pipe")
        descriptor = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(descriptor, bytes(4096))
        self.reset(f"exec > {shlex.quote(str(pipe))}")
        try:
            yield
        finally:
            os.close(descriptor)
            pipe.unlink()

    def shards(self) -> list[str]:
        return [word for word in self.log.read_text().split() if word.startswith("--shard=")]

    def running(self) -> list[int]:
        """The processes that were started here, and are now the real program."""
        real, found = Path(shutil.which("bulwark") or "").resolve(), []
        for line in self.log.read_text().splitlines():
            with contextlib.suppress(OSError):
                if Path("/proc", pid := line.split()[0], "exe").readlink() == real:
                    found.append(int(pid))
        return found

    def is_tidy(self) -> bool:
        return not self.running() and not any(self.scratch.glob("bulwark-shard-*"))


class Nodes:
    def __init__(self, cluster: Any, folders: pytest.TempPathFactory) -> None:
        self.cluster, self.folders = cluster, folders
        notice_deaths_soon = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        self.head = Node(cluster, folders.mktemp("head"), no_monitor=True, _system_config=notice_deaths_soon)

    def reset(self) -> None:
        if not self.cluster.worker_nodes:
            self.worker = Node(self.cluster, self.folders.mktemp("worker"))
        self.head.reset()
        self.worker.reset()


@pytest.fixture(scope="module")
def started(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Nodes]:
    # Ray keeps sockets in its folder, whose path must therefore be short.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # On any system, this keeps Ray to loopback. It is read on import.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        from ray.cluster_utils import Cluster

        # Even with the dashboard and usage statistics off, this server asks the clouds' metadata addresses.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        cluster = Cluster()
        try:
            nodes = Nodes(cluster, tmp_path_factory)
            patch.setenv("RAY_ADDRESS", cluster.address)
            yield nodes
        finally:
            cluster.shutdown()


@pytest.fixture
def nodes(started: Nodes) -> Iterator[Nodes]:
    started.reset()
    yield started
    wait_until(lambda: started.head.is_tidy() and started.worker.is_tidy())


@contextlib.contextmanager
def python(project: Project, *arguments: str) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=project.folder,
        env=os.environ | {"PYTHONPATH": SDK},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background job inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def driver(project: Project, arguments: str) -> "contextlib.AbstractContextManager[subprocess.Popen[str]]":
    return python(project, "-m", "bulwark.cluster", *shlex.split(arguments))


def finish(process: "subprocess.Popen[str]", code: int) -> tuple[str, str]:
    stdout, stderr = process.communicate(timeout=PATIENCE_S)
    assert process.returncode == code, stdout + stderr
    return stdout, stderr


def drive(project: Project, arguments: str, code: int) -> tuple[str, str]:
    with driver(project, arguments) as process:
        return finish(process, code)


def copy_bench(folder: Path) -> Path:
    return Path(shutil.copytree(REPOSITORY / "targets/bench", folder, dirs_exist_ok=True))


def test_a_folder_and_a_pack_are_sent_and_the_replay_command_works(nodes: Nodes, project: Project) -> None:
    copy_bench(project.folder)
    project.write(".env", "KEY=made-up")
    (project.folder / "node_modules").mkdir()
    (project.folder / "linked.toml").symlink_to("bulwark.toml")
    (project.folder / "outside").symlink_to(REPOSITORY)
    (pack := project.folder.parent / "slow.toml").write_text(PACK)
    nodes.worker.reset(f"ls -A > {shlex.quote(str(listing := nodes.worker.folder / 'listing'))}")
    nodes.head.follow(nodes.worker)

    flags = f"--trials 6 --pack {shlex.quote(str(pack))} --fault slow-lookup --fault timeout-after-commit"
    stdout, stderr = drive(project, f"-- {flags}", 1)

    assert "not sending .env, node_modules, outside" in stderr and "2 of 2 shards done" in stderr
    sent = set(listing.read_text().split())
    assert sent >= {"bulwark.toml", "linked.toml"} and not sent & {".env", "node_modules", "outside"}
    [run] = (project.folder / ".bulwark/runs").iterdir()
    assert json.loads((run / "scorecard.json").read_text()) == project.json(f"chaos {flags} --out ../alone", 1)
    replay = next(line for line in stdout.splitlines() if "bulwark replay" in line)
    project.run(replay.partition("bulwark ")[2], 1)
    assert [Path(path).resolve() for path in json.loads((run / "run.json").read_text())["packs"]] == [pack]


def test_the_function_returns_the_scorecard_of_a_target_in_place(nodes: Nodes, project: Project) -> None:
    copy_bench(project.folder / "bot")
    call = "chaos('bot', in_place=True, shards=3, trials=7, seed=5, faults='timeout-after-commit')"
    code = f"import json; from bulwark.cluster import chaos; print(json.dumps({call}))"
    with python(project, "-c", code) as process:
        stdout, stderr = finish(process, 0)
    assert json.loads(stdout) == project.json("chaos --target bot --trials 7 --seed 5 --fault timeout-after-commit", 1)
    assert "sending" not in stderr


def test_bad_input_is_not_retried_and_stops_the_other_shards(nodes: Nodes, project: Project) -> None:
    with nodes.worker.jammed():
        nodes.head.follow(nodes.worker, then='set -- "$@" --fault timeout-after-comit')
        stdout, stderr = drive(project, "--shards 2 -- --target bench --trials 4", 2)
        wait_until(nodes.worker.is_tidy)
    assert stdout == ""
    assert "did you mean `timeout-after-commit`?" in stderr and "Traceback" not in stderr
    assert len(nodes.head.shards()) == 1


def test_a_node_without_the_program_is_named(nodes: Nodes, project: Project) -> None:
    nodes.head.script.unlink()
    nodes.worker.script.unlink()
    _, stderr = drive(project, "--shards 1 -- --target bench", 2)
    assert "cannot find the program" in stderr and f"shard 1/1, on {socket.gethostname()} (127.0.0.1)" in stderr


def test_a_shard_that_is_always_killed_is_given_up(nodes: Nodes, project: Project) -> None:
    nodes.head.reset("kill -KILL $$")
    nodes.worker.reset("kill -KILL $$")
    _, stderr = drive(project, "--shards 1 -- --target bench", 3)
    assert "shard 1/1 did not finish: bulwark was killed by signal 9" in stderr
    assert len(nodes.head.shards() + nodes.worker.shards()) == 4


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_no_shard_outlives_the_driver(nodes: Nodes, project: Project, sent: signal.Signals, code: int) -> None:
    with nodes.head.jammed(), nodes.worker.jammed(), driver(project, "--shards 4 -- --target bench --trials 4") as run:
        wait_until(lambda: nodes.head.running() and nodes.worker.running())
        run.send_signal(sent)
        finish(run, code)
        wait_until(lambda: nodes.head.is_tidy() and nodes.worker.is_tidy())


def test_a_node_is_killed_mid_run_and_the_scorecard_is_that_of_one_machine(nodes: Nodes, project: Project) -> None:
    flags = "--target refundbot --trials 20 --fault timeout-after-commit --fault prompt-injection"
    alone = project.json(f"chaos {flags}", 1)
    nodes.head.follow(nodes.worker)
    with (
        nodes.worker.jammed(),
        driver(project, f"--address {nodes.cluster.address} --shards 4 -- --json {flags}") as run,
    ):
        wait_until(nodes.worker.running)
        nodes.cluster.remove_node(nodes.worker.ray, allow_graceful=False)
        stdout, _ = finish(run, 1)
        wait_until(nodes.worker.is_tidy)
    assert json.loads(stdout) == alone and alone["digest"]
    [lost] = nodes.worker.shards()
    assert lost in nodes.head.shards()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shards 0", "`--shards` must be from 1 to 10,000"),
        ("-- --shard 1/2", "the driver sets `--shard` itself"),
        ("-- --trials many", "--trials: invalid int value"),
        ("-- --target nowhere", "there is no bulwark.toml in nowhere"),
        ("", "big.bin takes the files for the nodes past 512 MiB"),
    ],
)
def test_what_is_wrong_here_is_refused_before_any_node_is_asked(project: Project, arguments: str, message: str) -> None:
    with (copy_bench(project.folder) / "big.bin").open("wb") as sparse:
        sparse.truncate(513 << 20)
    assert message in drive(project, arguments, 2)[1]


def test_staleness_is_judged_on_the_driver(project: Project) -> None:
    copy_bench(project.folder)
    build = '[[builds]]\ncomponent = "agent.wasm"\nfrom = "../agent.py"\n'
    project.edit("[backend]", f"{build}[backend]")
    (project.folder.parent / "agent.py").write_text("")
    assert "was not made by `bulwark build`" in drive(project, "", 2)[1]


def test_an_address_with_no_cluster_is_refused(project: Project) -> None:
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        _, stderr = drive(project, f"--address 127.0.0.1:{deaf.getsockname()[1]} -- --target bench", 2)
    assert "cannot join the Ray cluster" in stderr and "refused" in stderr


def test_ray_is_optional(project: Project) -> None:
    # With `-S` there are no installed packages.
    with python(project, "-S", "-m", "bulwark.cluster", "--", "--target=bench") as process:
        assert "Ray is not installed" in finish(process, 2)[1]
