"""Unmodified programs on the trial's clock and seed, the template that they are forked from, and real time."""

import json
import socket
import subprocess
import textwrap
from datetime import datetime

import pytest

from support.native_targets import (
    NODES,
    every_answer_is,
    harmless_fault,
    write_manifest,
    write_node_agent,
    write_python_agent,
)

VIRTUAL_AND_FORKED = {"clock": "virtual", "why_real": None, "forked": True, "why_cold": None}
LONG_DEADLINE = "limits.deadline_ms = 3000000\n"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


# Each of these agents takes a number of seconds as its task. It prints how each wait ended, and how long it took.
PYTHON_WAITS = """
    import asyncio, concurrent.futures, json, math, multiprocessing, queue, select, signal, socket, struct
    import subprocess, sys, threading, time

    def receive(set_timeout):
        near, far = socket.socketpair()
        set_timeout(near)
        return near.recv(1)

    def set_receive_timeout(near):
        near.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(wait), int(wait % 1 * 1e6)))

    def lock():
        held = threading.Lock()
        held.acquire()
        return held.acquire(timeout=wait)

    def condition():
        with (never := threading.Condition()):
            return never.wait(wait)

    def event_that_is_set():
        event = threading.Event()
        threading.Timer(wait, event.set).start()
        return event.wait(50 * wait)

    def future():
        over = threading.Event()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            try:
                return pool.submit(over.wait).result(wait)
            finally:
                over.set()

    def interrupted(set_timer):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        set_timer()
        time.sleep(50 * wait)

    def process():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[wait])
        child.start()
        child.join()
        return child.exitcode

    def process_that_is_late():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply_async(time.sleep, [50 * wait]).get(wait)

    wait = float(sys.stdin.read())
    waits = {
        "time.sleep": lambda: time.sleep(wait),
        "socket timeout": lambda: receive(lambda near: near.settimeout(wait)),
        "SO_RCVTIMEO": lambda: receive(set_receive_timeout),
        "HTTP timeout": lambda: call("/stuck", timeout=wait),
        "HTTPS timeout": lambda: urllib.request.urlopen("https://shop.example.com/stuck", timeout=wait),
        "Lock.acquire": lock,
        "Queue.get": lambda: queue.Queue().get(timeout=wait),
        "Condition.wait": condition,
        "Event.wait": lambda: threading.Event().wait(wait),
        "Event.set": event_that_is_set,
        "select": lambda: select.select([os.pipe()[0]], [], [], wait)[0],
        "asyncio.wait_for": lambda: asyncio.run(asyncio.wait_for(asyncio.sleep(50 * wait), wait)),
        "Future.result": future,
        "signal.alarm": lambda: interrupted(lambda: signal.alarm(math.ceil(wait))),
        "signal.setitimer": lambda: interrupted(lambda: signal.setitimer(signal.ITIMER_REAL, wait)),
        "subprocess timeout": lambda: subprocess.run(["sleep", str(50 * wait)], timeout=wait),
        "emptied environment": lambda: subprocess.run(["/bin/sleep", str(wait)], env={}).returncode,
        "os.system": lambda: os.system(f"sleep {wait}; exit 3") >> 8,
        "Process.join": process,
        "Pool timeout": process_that_is_late,
    }
    call("/orders/1")
    results = {}
    for name, action in waits.items():
        started, date = time.monotonic(), time.time()
        try:
            outcome = repr(action())
        except BaseException as error:
            outcome = type(error).__name__
        results[name] = [outcome, time.monotonic() - started, time.time() - date]
    print(json.dumps(results))
"""
PYTHON_OUTCOMES = {
    "time.sleep": "None",
    "socket timeout": "TimeoutError",
    "SO_RCVTIMEO": "BlockingIOError",
    "HTTP timeout": "TimeoutError",
    "HTTPS timeout": "TimeoutError",
    "Lock.acquire": "False",
    "Queue.get": "Empty",
    "Condition.wait": "False",
    "Event.wait": "False",
    "Event.set": "True",
    "select": "[]",
    "asyncio.wait_for": "TimeoutError",
    "Future.result": "TimeoutError",
    "signal.alarm": "KeyboardInterrupt",
    "signal.setitimer": "KeyboardInterrupt",
    "subprocess timeout": "TimeoutExpired",
    "emptied environment": "0",
    "os.system": "3",
    "Process.join": "0",
    "Pool timeout": "TimeoutError",
}
NODE_WAITS = """
    import { execFile, spawnSync } from "node:child_process";
    import { once } from "node:events";
    import { text } from "node:stream/consumers";
    import { promisify } from "node:util";
    import { Worker } from "node:worker_threads";

    const seconds = Number(await text(process.stdin));
    const ms = seconds * 1000;
    const block = `Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ${ms})`;
    const inWorker = async (code) => {
      const worker = new Worker(`const { parentPort } = require("node:worker_threads"); ${code}`, { eval: true });
      return (await once(worker, "message"))[0];
    };
    const waits = {
      setTimeout: () => new Promise((resolve) => setTimeout(resolve, ms, "fired")),
      "AbortSignal.timeout": () => fetch("https://shop.example.com/stuck", { signal: AbortSignal.timeout(ms) }),
      "Atomics.wait": () => eval(block),
      "Atomics.wait in a worker": () => inWorker(`parentPort.postMessage(${block})`),
      "setTimeout in a worker": () => inWorker(`setTimeout(() => parentPort.postMessage("fired"), ${ms})`),
      execFile: async () => (await promisify(execFile)("sh", ["-c", `sleep ${seconds}; printf woke`])).stdout,
      "spawnSync timeout": () => spawnSync("sleep", [String(50 * seconds)], { timeout: ms }).error.code,
    };
    await (await fetch(`${process.env.SHOP}/orders/1`)).text();
    const results = {};
    for (const [name, action] of Object.entries(waits)) {
      const [started, date] = [performance.now(), Date.now()];
      const outcome = await Promise.resolve().then(action).catch((error) => error.name);
      // On a busy machine, a worker thread's start or end can move the clock by a few microseconds.
      const taken = [performance.now() - started, Date.now() - date].map((spent) => Math.floor(spent / 10) / 100);
      results[name] = [outcome, ...taken];
    }
    console.log(JSON.stringify(results));
"""
NODE_OUTCOMES = {
    "setTimeout": "fired",
    "AbortSignal.timeout": "TimeoutError",
    "Atomics.wait": "timed-out",
    "Atomics.wait in a worker": "timed-out",
    "setTimeout in a worker": "fired",
    "execFile": "woke",
    "spawnSync timeout": "ETIMEDOUT",
}


@pytest.mark.parametrize("runtime", ["Python", *NODES])
@pytest.mark.parametrize(
    ("clock", "wait_s", "margin_s"), [("virtual", 80, 0.2), pytest.param("real", 0.1, 3, marks=pytest.mark.realtime)]
)
def test_each_wait_ends_the_same_way_on_either_clock(project, runtime, clock, wait_s, margin_s):
    if runtime == "Python":
        write_python_agent(project, PYTHON_WAITS, LONG_DEADLINE, tasks=[str(wait_s)])
    else:
        write_node_agent(project, NODE_WAITS, LONG_DEADLINE, tasks=[str(wait_s)], node=NODES[runtime])
    trial = project.json("replay --seed 1" + " --real-time" * (clock == "real"), 0)
    assert (trial["native"]["clock"], trial["hermetic"]) == (clock, clock == "virtual"), trial["native"]
    results = json.loads(trial["answer"])
    outcomes = {name: outcome for name, (outcome, *_) in results.items()}
    assert outcomes == (PYTHON_OUTCOMES if runtime == "Python" else NODE_OUTCOMES)
    # Node counts a timer from the start of its loop's turn, so in real time one can seem to fire early.
    least_s = wait_s - 0.05
    mistimed = {
        name: times for name, (_, *times) in results.items() if min(times) < least_s or max(times) > wait_s + margin_s
    }
    assert mistimed == {}


SPINS = {
    "Python": "import time\nend = time.time() + 5\nwhile time.time() < end: pass\nprint('over')",
    "Node": "const end = Date.now() + 5000;\nwhile (Date.now() < end);\nconsole.log('over');",
}


@pytest.mark.parametrize("runtime", SPINS)
def test_a_loop_that_spins_on_the_clock_ends(project, runtime):
    (write_python_agent if runtime == "Python" else write_node_agent)(project, SPINS[runtime])
    trial = project.json("replay --seed 1", 0)
    assert (trial["answer"], trial["native"]["clock"]) == ("over", "virtual")


@pytest.mark.realtime
def test_a_true_hang_is_caught_in_real_time(project):
    agent = """
        try:
            call("/refunds", b"1")
        except OSError:
            while True: pass
    """
    write_python_agent(project, agent, "limits = { startup_ms = 1500, real_time_ms = 300 }")
    trial = project.json("replay --seed 1 --fault write-unavailable --tries 1", 1)
    assert (trial["outcome"], trial["native"]["clock"]) == ("limit", "virtual")
    assert "busy for 1800 ms of real time (limits.real_time_ms)" in trial["cause"]


BIG_BODIES = {
    "Python": """
        import time
        started = time.monotonic()
        reply = urllib.request.urlopen("https://shop.example.com/refunds", b"q" * 4_000_000, timeout=1).read()
        print(len(reply), round((time.monotonic() - started) * 1000))
    """,
    "Node": """
        const started = performance.now();
        const options = { method: "POST", body: "q".repeat(4_000_000), signal: AbortSignal.timeout(1000) };
        const reply = await (await fetch("https://shop.example.com/refunds", options)).text();
        console.log(reply.length, Math.round(performance.now() - started));
    """,
}


@pytest.mark.parametrize("runtime", ["Python", slow("Node")])
def test_the_clock_stands_still_while_big_bodies_are_in_flight(project, runtime):
    rule = '{ says = "It arrives whole.", check = "size(effects.refund[0].body) == 4000000" }'
    (write_python_agent if runtime == "Python" else write_node_agent)(project, BIG_BODIES[runtime], rule=rule)
    project.edit('reply.body = "done"', f'reply.body = "{"r" * 3_000_000}", latency_ms = 200')
    trial = project.json("replay --seed 1", 0)
    size, elapsed_ms = map(int, trial["answer"].split())
    assert (size, trial["native"]["clock"]) == (3_000_000, "virtual")
    assert 200 <= elapsed_ms <= 210


def test_a_stdio_mcp_server_shares_the_clock(project):
    project.write(
        "rooms.py",
        """
        import json, os, sys, time

        for line in sys.stdin:
            request = json.loads(line)
            if request["method"] == "tools/list":
                time.sleep(0 if "QUICK" in os.environ else 20)
                result = {"tools": [{"name": "reserve", "inputSchema": {"type": "object"}}]}
            else:
                result = {"content": [{"type": "text", "text": "room 7"}]}
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
        """,
    )
    project.write(
        "agent.py",
        """
        import json, select, subprocess, time

        command = ["bulwark", "mcp", "--name", "rooms", "--", "python3", "rooms.py"]
        server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

        def ask(number, method, **params):
            started, request = time.monotonic(), {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
            print(json.dumps(request), file=server.stdin, flush=True)
            is_answered = select.select([server.stdout], [], [], 80)[0]
            result = json.loads(server.stdout.readline())["result"] if is_answered else None
            return result, int(time.monotonic() - started)

        _, listing_s = ask(1, "tools/list")
        result, call_s = ask(2, "tools/call", name="reserve", arguments={})
        print(listing_s, result["content"][0]["text"] if result else f"no answer in {call_s} s")
        """,
    )
    project.run("record -- python3 agent.py", 0, task="x", env={"QUICK": "1"})
    clean = project.json("replay --seed 1", 0)
    assert (clean["answer"], clean["native"]["clock"], clean["hermetic"]) == ("20 room 7", "virtual", True)
    held = project.json("replay --seed 1 --fault timeout-after-commit", 0)
    assert held["answer"] == "20 no answer in 80 s"


PYTHON_RANDOM = """
    import json, random, secrets, subprocess, uuid
    print(json.dumps({
        "uuid4": str(uuid.uuid4()),
        "random": random.random(),
        "SystemRandom": secrets.randbits(64),
        "/dev/urandom": open("/dev/urandom", "rb", buffering=0).read(16).hex(),
        "a child": subprocess.check_output(["head", "-c16", "/dev/urandom"]).hex(),
    }))
"""
NODE_RANDOM = """
    import { randomBytes } from "node:crypto";
    console.log(JSON.stringify({ uuid: crypto.randomUUID(), math: Math.random(), bytes: randomBytes(16).join() }));
"""


@pytest.mark.parametrize("runtime", ["Python", slow("Node 20"), "Node 26"])
def test_random_numbers_come_from_the_seed(project, runtime):
    if runtime == "Python":
        write_python_agent(project, PYTHON_RANDOM)
    else:
        write_node_agent(project, NODE_RANDOM, node=NODES[runtime])
    first, again, other = (json.loads(project.json(f"replay --seed {seed}", 0)["answer"]) for seed in (1, 1, 2))
    assert first == again
    assert [source for source in first if first[source] == other[source]] == []


RACES = {
    "Python": """
        import concurrent.futures, random, uuid
        finished = []

        def work(number):
            sum(range(random.randrange(100_000)))
            call("/refunds", f"{number} {uuid.uuid4()}".encode())
            finished.append(number)

        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            list(pool.map(work, range(4)))
        print(finished)
    """,
    "Node": """
        import { pbkdf2 } from "node:crypto";
        import { promisify } from "node:util";
        const finished = [];
        const work = async (number) => {
          await promisify(pbkdf2)("a", "b", 1 + Math.floor(Math.random() * 2000), 8, "sha256");
          const options = { method: "POST", body: `${number} ${crypto.randomUUID()}` };
          if (!(await fetch(`${process.env.SHOP}/refunds`, options)).ok) throw new Error(`${finished} ${number}`);
          finished.push(number);
        };
        await Promise.all([0, 1, 2].map(work));
        console.log(finished.join());
    """,
}


@pytest.mark.parametrize(
    ("runtime", "trials"),
    [("Python", 2), slow("Python", 40), slow("Node", 20)],
)
def test_racing_threads_give_one_digest_with_any_number_of_jobs(project, runtime, trials):
    (write_python_agent if runtime == "Python" else write_node_agent)(project, RACES[runtime])
    one, many = (project.json(f"chaos --fault write-unavailable --trials {trials} --jobs {n}", 1) for n in (1, 4))
    assert one["hermetic"] and one["digest"] and one["baseline"]["distinct_traces"] == trials
    assert one == many
    failure = one["faults"][0]["failures"][0]
    assert project.json(f"replay --fault write-unavailable --seed {failure['seed']}", 1)["digest"] == failure["digest"]


def test_an_agent_that_does_not_repeat_is_reported(project):
    # The kernel makes up this value for each reader, and no library call takes part.
    agent = 'call("/orders/1")\nprint(open("/proc/sys/kernel/random/uuid").read())'
    write_python_agent(project, agent, harmless_fault("order"))
    ran = project.run("chaos --json --fault harmless --trials 2", 0)
    card = json.loads(ran.stdout)
    assert (card["native"]["clock"], card["hermetic"], card["digest"]) == ("virtual", False, None)
    assert "does not repeat" in ran.stderr


def why_real(project, flags=""):
    ran = project.run(f"replay --json --seed 1 {flags}", 0)
    trial = json.loads(ran.stdout)
    assert (trial["native"]["clock"], trial["hermetic"], trial["answer"]) == ("real", False, "hello")
    assert flags or f"runs in real time, since {trial['native']['why_real']}" in ran.stderr
    return trial["native"]["why_real"]


def test_a_static_program_runs_in_real_time(project):
    project.write("agent.c", '#include <stdio.h>\nint main(void) { puts("hello"); }\n')
    subprocess.run(["cc", "-static", "-o", "agent", "agent.c"], cwd=project.folder, check=True)
    write_manifest(project, ["./agent"])
    assert "static" in why_real(project)


@pytest.mark.parametrize(
    ("settings", "flags", "reason"),
    [
        ('agent.network = "open"', "", "its network is open"),
        ('agent.sockets = ["localhost:PORT"]', "", "`sockets`"),
        ("", "--real-time", "`--real-time`"),
    ],
)
def test_real_time_is_used_with_a_reason(project, settings, flags, reason):
    with socket.create_server(("127.0.0.1", 0)) as database:
        write_manifest(project, ["echo", "hello"], settings.replace("PORT", str(database.getsockname()[1])))
        assert reason in why_real(project, flags)


def test_the_date_is_the_one_that_the_manifest_gives(project):
    date = "2031-02-03T04:05:06Z"
    agent = """
        import subprocess, time
        print(int(time.time()), subprocess.check_output(["date", "+%s"], text=True))
    """
    write_python_agent(project, agent, f'agent.starts_at = "{date}"')
    starts = [project.json(f"replay --seed {seed}", 0)["answer"].split() for seed in (1, 2, 3)]
    assert all(
        own == childs and 0 <= int(own) - datetime.fromisoformat(date).timestamp() < 60 for own, childs in starts
    )
    assert len({own for own, _ in starts}) > 1
    project.edit(date, "next week")
    assert "`starts_at` is a date" in project.run("replay --seed 1", 2).stderr


@pytest.fixture
def install(project, tmp_path):
    """Installs a module named `library` where Python's libraries are, and returns the settings that find it."""

    def install(code):
        (tmp_path / "site-packages").mkdir()
        (tmp_path / "site-packages" / "library.py").write_text(textwrap.dedent(code))
        return f"agent.env.PYTHONPATH = {json.dumps(str(tmp_path / 'site-packages'))}\n"

    return install


def test_libraries_are_imported_once_and_the_users_code_runs_afresh(project, install):
    settings = install('import os\nimported_by, mode, seen = os.getpid(), os.environ.get("MODE"), []')
    project.write("own.py", "import os\nimported_by = os.getpid()")
    agent = """
        assert "MODE" not in os.environ
        os.environ["MODE"] = "careful"
        import library, own
        library.seen.append(call("/orders/1"))
        print(library.imported_by == os.getpid(), own.imported_by == os.getpid(), library.mode, library.seen)
    """
    rule = every_answer_is("False True careful ['paid']")
    write_python_agent(project, agent, settings + harmless_fault("order"), rule=rule)
    assert project.json("chaos --fault harmless --trials 3 --jobs 1", 0)["native"] == VIRTUAL_AND_FORKED


def test_a_library_that_starts_a_thread_makes_each_trial_start_cold(project, install):
    library = """
        import queue, threading
        jobs = queue.Queue()
        threading.Thread(target=lambda: jobs.get()(), daemon=True).start()
    """
    agent = """
        import library, threading
        done = threading.Event()
        library.jobs.put(done.set)
        print(done.wait(10))
    """
    write_python_agent(project, agent, install(library))
    trial = project.json("replay --seed 1", 0)
    assert (trial["answer"], trial["native"]["clock"], trial["native"]["forked"]) == ("True", "virtual", False)
    assert "starts a thread" in trial["native"]["why_cold"]


def test_a_forked_agent_ends_as_a_cold_one_does(project, install):
    agent = """
        import atexit, library, sys, threading
        atexit.register(print, "own atexit")
        threading.Timer(5, print, ["thread"]).start()
        try:
            call("/refunds", b"1")
        except OSError:
            sys.exit(7)
    """
    write_python_agent(project, agent, install('import atexit\natexit.register(print, "library atexit")'))
    trial = project.json("replay --seed 1 --fault write-unavailable", 1)
    assert (trial["native"], trial["cause"]) == (VIRTUAL_AND_FORKED, "the agent exited with code 7")
    assert trial["answer"].splitlines() == ["thread", "own atexit", "library atexit"]


def test_timeout_after_commit_outlasts_a_long_timeout_on_a_recorded_target(project, tmp_path):
    (tmp_path / "world.py").write_text("def handle(*request):\n    return 201, {}, b'done'\n")
    project.write(
        "agent.py",
        """
        import urllib.request
        for attempt in range(3):
            try:
                urllib.request.urlopen("https://shop.example.com/refunds", b"order=1042", timeout=80)
                break
            except TimeoutError:
                continue
        print("Refunded.")
        """,
    )
    project.run("record -- python3 agent.py", 0, world=tmp_path / "world.py", task="Refund order 1042.")
    [fault] = project.json("chaos --fault timeout-after-commit --trials 2", 1)["faults"]
    assert (fault["fired"], fault["passed"]) == (2, 0)
    assert [failure["outcome"] for failure in fault["failures"]] == ["answered"] * 2
    assert any("waited 80 s" in link["says"] for link in fault["weak_links"]), fault["weak_links"]


@pytest.mark.parametrize("lock", ["flock", "lockf"])
def test_an_alarm_ends_a_wait_for_a_file_lock(project, lock):
    agent = f"""
        import fcntl, signal, time

        if os.fork() == 0:
            fcntl.{lock}(held := open("lock", "w"), fcntl.LOCK_EX)
            time.sleep(1000)
        time.sleep(1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(5)
        started = time.monotonic()
        try:
            fcntl.{lock}(open("lock", "w"), fcntl.LOCK_EX)
        except KeyboardInterrupt:
            print(round(time.monotonic() - started))
    """
    write_python_agent(project, agent)
    trial = project.json("replay --seed 1", 0)
    assert (trial["answer"], trial["native"]["clock"]) == ("5", "virtual")


def test_a_new_file_ages_with_the_virtual_clock(project):
    agent = """
        import time
        open("cache", "w").close()
        time.sleep(20)
        print(round(time.time() - os.stat("cache").st_mtime))
    """
    write_python_agent(project, agent)
    assert project.json("replay --seed 1", 0)["answer"] == "20"
