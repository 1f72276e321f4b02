"""Shield as a process: how it drains on a signal, and how it runs around an agent's command."""

import json
import os
import signal
import subprocess
from select import select

import pytest

from support.project import Project
from support.shield import (
    DONE,
    HANDED_OFF,
    LOOK,
    ORDER,
    PATIENCE_S,
    PYTHON,
    REFUND,
    STOPS_REFUNDS,
    eventually,
    finish,
    fix,
    hand_off,
    rogue,
    serving,
    shielded,
    started,
    write_target,
)


class TestDraining:
    @staticmethod
    def drain(shield, number=signal.SIGTERM):
        shield.process.send_signal(number)
        eventually(lambda: shield.health["status"] == "draining")

    @pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
    def test_open_runs_finish_and_no_new_one_starts(self, project, shop, number):
        write_target(project, shop.url, [fix("idempotency", "write")])
        shop.hold("/refunds")
        with serving(project, "--drain-seconds", 600) as shield:
            run = shield.open()
            held = run.begin(REFUND)
            eventually(lambda: shop.received)
            self.drain(shield, number)
            assert shield.ask("GET /health").status == 503
            assert shield.ask("POST /runs").refusal == (503, "draining")
            shop.released.set()
            assert (finish(held).json, run.call(LOOK).json) == (DONE, ORDER)
            assert run.close(answer="Done.")["answer"] == "Done."
            assert shield.exit_code() == 0

    def test_a_run_that_is_left_is_handed_off(self, project, shop):
        write_target(project, shop.url, [hand_off(crashes=True)])
        with serving(project, "--drain-seconds", 1) as shield:
            shield.open(task="left")
            shield.process.terminate()
            assert shield.exit_code() == 1
        assert [request.body for request in shop.received] == ['{"task":"left"}']

    def test_a_second_signal_ends_the_wait(self, project, shop):
        write_target(project, shop.url)
        with serving(project, "--drain-seconds", 600) as shield:
            shield.open()
            self.drain(shield)
            shield.process.terminate()
            assert shield.exit_code() == 1


class TestAroundACommand:
    # It makes one request, and then waits to be killed.
    STUBBORN = """
        import os, time, urllib.request
        try:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(os.environ["SHOP_URL"] + "/refunds", b"")
        finally:
            time.sleep(600)
    """

    @pytest.mark.parametrize("fixes", [[], [hand_off()]], ids=["direct", "with the task and the outcome held"])
    @pytest.mark.parametrize(("ending", "code"), [("exit 0", 0), ("exit 7", 7), ("kill -KILL $$", 137)])
    def test_the_streams_and_the_exit_code_are_the_commands(self, project, shop, fixes, ending, code):
        write_target(project, shop.url, fixes)
        ran = shielded(project, "--", "sh", "-c", f"cat; echo aside >&2; {ending}", task="é\ntwo\n")
        assert (ran.returncode, ran.stdout) == (code, "é\ntwo\n") and "aside\n" in ran.stderr

    def test_stdin_and_stdout_are_not_held_unless_a_fix_needs_them(self, project, shop):
        write_target(project, shop.url, [fix("backoff")])
        with started(project, ["--", "cat"], stdin=subprocess.PIPE) as process:
            print("hello", file=process.stdin, flush=True)
            assert select([process.stdout], [], [], PATIENCE_S)[0] and process.stdout.readline() == "hello\n"
            process.stdin.close()
            assert process.wait(PATIENCE_S) == 0

    def test_it_has_the_users_folder_and_environment(self, project, shop):
        (project.folder / "target").mkdir()
        agent = {"command": ["true"], "env": {"KEY": "made-up", "REGION": "manifest"}}
        write_target(Project(project.folder / "target"), shop.url, agent=agent)
        script = 'echo "$KEY $REGION $OTHER"; pwd -P'
        ran = shielded(project, "--target", "target", "--", "sh", "-c", script, env={"KEY": "real", "OTHER": "own"})
        assert ran.stdout == f"real manifest own\n{project.folder.resolve()}\n"

    @pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
    def test_a_signal_is_passed_on(self, project, shop, number):
        write_target(project, shop.url)
        script = "trap 'exit 15' TERM; trap 'exit 1' HUP; echo ready; while :; do sleep 0.02; done"
        with started(project, ["--", "sh", "-c", script]) as process:
            assert process.stdout.readline() == "ready\n"
            process.send_signal(number)
            assert process.wait(PATIENCE_S) == number

    @pytest.mark.parametrize(
        ("fixes", "code", "stdout", "said"),
        [
            ([STOPS_REFUNDS], 1, "", "not authorised"),
            ([hand_off(), STOPS_REFUNDS], 0, f"{HANDED_OFF}\n", "hand-off"),
            ([rogue("refund", "trap")], 1, "", "rogue-fix"),
        ],
        ids=["a stop", "a hand-off", "a trap"],
    )
    def test_the_command_is_killed_with_its_children(self, project, shop, fixes, code, stdout, said):
        write_target(project, shop.url, fixes)
        project.write("agent.py", self.STUBBORN)
        ran = shielded(project, "--", "sh", "-c", '"$@"; echo survived', "sh", *PYTHON, "agent.py")
        assert (ran.returncode, ran.stdout) == (code, stdout) and said in ran.stderr
        eventually(lambda: project.processes() == [])
        assert REFUND not in shop.routes

    def test_it_does_not_start_without_a_task_that_a_fix_needs_or_a_program(self, project, shop):
        write_target(project, shop.url, [hand_off()])
        ran = shielded(project, "--", "echo", "ran", task="")
        assert (ran.returncode, ran.stdout) == (2, "") and "hand-off" in ran.stderr
        ran = shielded(project, "--", "./no-such-agent")
        assert ran.returncode == 2 and "no-such-agent" in ran.stderr

    @pytest.mark.parametrize("node", ["OLD_NODE", "NEW_NODE"])
    def test_a_node_agent_by_its_variable_and_by_the_proxy(self, project, secure_shop, stranger, authority, node):
        write_target(project, secure_shop.url, [fix("idempotency", "write", once=True)])
        project.write(
            "agent.mjs",
            f"""
            for (const base of [process.env.SHOP_URL, "{secure_shop.url}", "{stranger.url}"]) {{
              const reply = await fetch(base + "/refunds", {{ method: "POST", body: "49" }}).catch(() => null);
              console.log(reply?.ok ? await reply.text() : "refused");
            }}
            """,
        )
        env = {"SSL_CERT_FILE": str(authority.file)}
        ran = shielded(project, "--", os.environ.get(node, "node"), "agent.mjs", env=env)
        assert ran.stdout.splitlines() == [json.dumps(DONE), json.dumps(DONE), "refused"], ran.stderr
        assert (secure_shop.routes, stranger.routes) == ([REFUND], [])
