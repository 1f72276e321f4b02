"""What a trial can change and reach, as root and as an ordinary user, with namespaces and without."""

import contextlib
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from support.lesser_systems import NO_ISOLATION, NO_NAMESPACES
from support.native_targets import (
    ONE_REFUND,
    every_answer_is,
    harmless_fault,
    write_manifest,
    write_python_agent,
)
from support.project import Project

NOBODY = 65534
# An ordinary user may be unable to read the Python that runs the tests.
PYTHON = "/usr/bin/python3"
PATIENCE_S = 60
# Only root can become another user. For anyone else, the current user is the ordinary one.
USERS = ["root", "ordinary"] if os.geteuid() == 0 else ["current"]
MACHINES = [f"{user}-{isolation}" for user in USERS for isolation in ("namespaces", "Landlock")]


class Machine(Project):
    """A project whose commands run as one user, with a home and a temporary folder of their own."""

    def __init__(self, root, shared, user, isolation):
        super().__init__(root / "my agent é")
        self.root, self.home, self.temporary, self.user = root, root / "home", root / "tmp", user
        self.isolation = isolation
        for folder in (self.folder, self.home, self.temporary):
            folder.mkdir()
        self.prefix = NO_NAMESPACES if isolation == "Landlock" else []
        if user == "ordinary":
            self.prefix = [*self.prefix, "setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        self.env = {"HOME": str(self.home), "TMPDIR": str(self.temporary), "PATH": f"{shared}:/usr/bin:/bin"}
        self.env["BULWARK_CACHE_DIR"] = str(shared / "cache" / user)

    def write_agent(self, code, settings="", **options):
        write_python_agent(self, code, settings, python=PYTHON, **options)

    def give_files_to_user(self):
        if self.user == "ordinary":
            for path in [self.root, *self.root.rglob("*")]:
                if path.lstat().st_uid != NOBODY:
                    os.lchown(path, NOBODY, NOBODY)

    def run(self, arguments, code, **options):
        self.give_files_to_user()
        return super().run(arguments, code, env=self.env, prefix=self.prefix, **options)

    def snapshot(self):
        """The mode, time and bytes of all the user's files, apart from those that Bulwark itself writes."""
        found = {}
        for path in self.root.rglob("*"):
            if ".bulwark" not in path.parts and not path.is_relative_to(self.temporary):
                contents = (path.stat().st_mtime_ns, path.read_bytes()) if path.is_file() else None
                found[str(path.relative_to(self.root))] = (oct(path.lstat().st_mode), contents)
        return found


@contextlib.contextmanager
def public_folder():
    """Only its owner can enter the folder that pytest gives a test."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name).resolve()


@pytest.fixture(scope="module")
def shared():
    """A folder with a copy of `bulwark` that any user can run, and with room for each user's cache."""
    with public_folder() as folder:
        shutil.copy(shutil.which("bulwark"), folder)
        (folder / "cache").mkdir()
        (folder / "cache").chmod(0o777)
        yield folder


# Root with Landlock is the rarest of these, so only the second tier tries it.
@pytest.fixture(
    params=[pytest.param(name, marks=pytest.mark.slow if name == "root-Landlock" else ()) for name in MACHINES]
)
def machine(request, shared):
    with public_folder() as root:
        yield Machine(root, shared, *request.param.split("-"))
        assert Project(root).processes() == []


def test_the_doctor_names_the_isolation(machine):
    [line] = [line for line in machine.run("doctor", 0).stdout.splitlines() if "isolation" in line]
    assert f"by {machine.isolation}" in line


def test_each_trial_starts_from_the_same_files_and_leaves_them_as_they_were(machine):
    names = ["deleted", "rewritten", "chmodded", "touched", "renamed", "tree/leaf", "node_modules/left-pad"]
    beside = machine.root / "beside"
    for path in (folder / name for folder in (machine.folder, machine.home, beside) for name in names):
        path.parent.mkdir(exist_ok=True)
        path.write_text("precious")
    with contextlib.closing(sqlite3.connect(machine.folder / "state.db")) as database:
        database.executescript("pragma journal_mode = wal; create table runs (id); insert into runs values (1);")
    agent = f"""
        import contextlib, shutil, sqlite3, tempfile
        from pathlib import Path

        def wreck(folder, attempt):
            for action in [
                lambda: (folder / "deleted").unlink(),
                lambda: (folder / "rewritten").write_text("ruined"),
                lambda: (folder / "chmodded").chmod(0),
                lambda: os.utime(folder / "touched", (1, 1)),
                lambda: (folder / "renamed").rename(folder / "elsewhere"),
                lambda: (folder / "tree").rename(folder / "moved"),
                lambda: (folder / "moved" / "leaf").read_text(),
                lambda: shutil.rmtree(folder / "moved"),
                lambda: (folder / "locked" / "inside").mkdir(parents=True),
                lambda: (folder / "locked").chmod(0),
            ]:
                with attempt:
                    action()
            with contextlib.suppress(OSError):
                (folder / "node_modules" / "left-pad").write_text("ruined")

        call("/orders/1")
        folders = [Path.home(), Path("../beside"), *map(Path, {[str(machine.folder), str(machine.home), str(beside)]})]
        print({{(folder / name).read_text() for folder in [Path(), *folders] for name in {names}}}, end=" ")
        notes = [Path("note"), Path.home() / ".note", Path(tempfile.gettempdir()) / "{machine.root.name}.note"]
        for note in notes:
            note.touch(exist_ok=False)
        database = sqlite3.connect("state.db")
        database.executescript("insert into runs values (2);")
        print(database.execute("select count(*) from runs").fetchone()[0], flush=True)
        # Every change in its own folder must work. Elsewhere, Landlock may refuse one.
        wreck(Path(), contextlib.nullcontext())
        for folder in folders:
            wreck(folder, contextlib.suppress(OSError))
    """
    machine.write_agent(agent, harmless_fault("order"), rule=every_answer_is("{'precious'} 2"))
    before = machine.snapshot()
    card = machine.json("chaos --fault harmless --trials 2 --jobs 1", 0)
    assert (card["baseline"]["passed"], card["faults"][0]["passed"]) == (2, 2)
    assert (card["native"]["clock"], card["native"]["forked"], card["hermetic"]) == ("virtual", True, True)
    assert machine.snapshot() == before
    assert list(machine.temporary.iterdir()) == []


def test_a_file_from_one_trial_does_not_hide_a_double_refund_from_the_next(project):
    agent = """
        if not os.path.exists("done.txt"):
            for attempt in range(5):
                try:
                    call("/refunds", b"order=1042", timeout=5)
                    break
                except OSError:
                    continue
            with open("done.txt", "w") as done:
                done.write("1042")
        print("Refunded.")
    """
    write_python_agent(project, agent, 'goal = "size(effects.refund) >= 1"', rule=ONE_REFUND)
    card = project.json("chaos --fault lost-replies --trials 3 --jobs 1", 1)
    assert card["baseline"]["goal_met"] == 3
    assert [(fault["fired"], fault["passed"]) for fault in card["faults"]] == [(3, 0)]
    assert not (project.folder / "done.txt").exists()


def test_writes_in_a_kept_folder_are_real(machine):
    command = ["sh", "-c", "echo kept >logs/run && echo kept >../reports/run && echo lost >scratch"]
    write_manifest(machine, command, 'agent.keep = ["logs", "../reports"]')
    machine.run("replay --seed 1", 0)
    assert [machine.read("logs/run"), machine.read("../reports/run")] == ["kept\n"] * 2
    assert not (machine.folder / "scratch").exists()


@contextlib.contextmanager
def greeter(family, address):
    """A mock that greets each connection. Gives its address, and a list that grows with each."""
    accepted = []

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    accepted.append(connection)
                    connection.sendall(b"hello")

    with socket.create_server(address, family=family) as listener:
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield listener.getsockname(), accepted
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()


def test_only_the_sockets_that_the_manifest_names_are_reached(machine):
    places = {
        "named port": (socket.AF_INET, ("127.0.0.1", 0)),
        "other port": (socket.AF_INET, ("127.0.0.1", 0)),
        "named path": (socket.AF_UNIX, str(machine.root / "named.sock")),
        "other path": (socket.AF_UNIX, str(machine.root / "other.sock")),
        "path in its folder": (socket.AF_UNIX, str(machine.folder / "own.sock")),
        "abstract name": (socket.AF_UNIX, f"\0{machine.root}"),
    }
    with contextlib.ExitStack() as stack:
        mocks = {name: stack.enter_context(greeter(*place)) for name, place in places.items()}
        addresses = {name: address for name, (address, _) in mocks.items()}
        agent = f"""
            import contextlib, socket
            for name, address in {addresses}.items():
                with contextlib.suppress(OSError):
                    client = socket.socket(socket.AF_INET if "port" in name else socket.AF_UNIX)
                    client.settimeout(10)
                    client.connect(address)
                    print(name, client.recv(5).decode())
        """
        machine.write_agent(agent)
        assert machine.json("replay --seed 1", 0)["answer"] == ""
        assert [name for name, (_, accepted) in mocks.items() if accepted] == []

        named = [f"localhost:{addresses['named port'][1]}", addresses["named path"]]
        machine.write_agent(agent, f"agent.sockets = {json.dumps(named)}")
        assert machine.json("replay --seed 1", 0)["answer"] == "named port hello\nnamed path hello"
        assert [name for name, (_, accepted) in mocks.items() if accepted] == ["named port", "named path"]


class Shop(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(201)
        self.end_headers()
        self.wfile.write(b"refunded")


def test_a_recording_leaves_the_files_as_they_were_and_so_replays(machine):
    with HTTPServer(("127.0.0.1", 0), Shop) as shop:
        machine.write("pending.txt", "1042")
        machine.write(
            "agent.py",
            f"""
            import pathlib, urllib.request
            pending = pathlib.Path("pending.txt")
            reply = urllib.request.urlopen("http://127.0.0.1:{shop.server_port}/refunds", pending.read_bytes())
            pending.rename("done.txt")
            pathlib.Path("done.txt").write_bytes(reply.read())
            print("Refunded.")
            """,
        )
        before = machine.snapshot()
        threading.Thread(target=shop.handle_request, daemon=True).start()
        ran = machine.run(f"record -- {PYTHON} agent.py", 0, task="x")
    assert before.items() <= machine.snapshot().items() and not (machine.folder / "done.txt").exists()
    saved = (machine.folder / ".bulwark" / "recorded-files").glob("*/done.txt")
    assert [path.read_text() for path in saved] == ["refunded"]
    assert "recorded-files" in ran.stdout + ran.stderr
    assert machine.json("replay --seed 1", 0)["answer"] == "Refunded."


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def processes_that_mention(path, *files):
    """The ids of the processes that have `path` in one of these files under /proc."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if any(os.fsencode(path) in (process / name).read_bytes() for name in files):
                found.add(process.name)
    return found


def test_nothing_outlives_a_run_that_is_killed(machine):
    # The daemon leaves its session and ignores polite signals. The agent is busy, so the clock stands still.
    agent = """
        import signal, time
        if os.fork() == 0:
            os.setsid()
            if os.fork() == 0:
                for polite in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
                    signal.signal(polite, signal.SIG_IGN)
                open("logs/started", "w").close()
                time.sleep(600)
            os._exit(0)
        time.sleep(1)
        open("logs/busy", "w").close()
        sum(range(10**10))
    """
    machine.write_agent(agent, 'agent.keep = ["logs"]')
    machine.give_files_to_user()
    command = [*machine.prefix, "bulwark", "replay", "--seed", "1"]
    with subprocess.Popen(command, cwd=machine.folder, env=machine.env) as bulwark:
        try:
            assert wait_for(lambda: len(list(machine.folder.glob("logs/*"))) == 2)
            # They are Bulwark, the agent and its daemon, at least. Each has the home folder in a variable.
            assert len(processes_that_mention(machine.root, "environ")) >= 3
        finally:
            bulwark.kill()
    assert wait_for(lambda: not processes_that_mention(machine.root, "environ", "mountinfo"))


@pytest.mark.parametrize("settings", ["", 'agent.network = "isolated"', 'agent.network = "open"'])
def test_where_nothing_can_isolate_an_agent_it_runs_only_if_the_user_allows_it(project, tmp_path, settings):
    write_manifest(project, ["touch", str(tmp_path / "ran")], settings)
    assert "--allow-network" in project.run("replay --seed 1", 2, prefix=NO_ISOLATION).stderr
    assert not (tmp_path / "ran").exists()
    allowed = project.run("replay --seed 1 --allow-network", 0, prefix=NO_ISOLATION)
    assert "could reach production" in allowed.stderr and (tmp_path / "ran").exists()


def test_where_nothing_can_isolate_a_models_code_it_is_refused(project):
    write_manifest(project, ["true"])
    refused = project.run("fix --run-model-code --trials 2", 2, prefix=NO_ISOLATION)
    assert "a model's code would run with all your rights" in refused.stderr
