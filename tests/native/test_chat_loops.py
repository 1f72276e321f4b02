"""Programs that loop on their stdin get a turn each time that they wait for one, and so keep their memory."""

import textwrap

import pytest

from support.native_targets import NODES, write_manifest

TURNS = ["one", "two", "three"]
REMEMBERED = ["paid one", "paid one+two", "paid one+two+three"]
PYTHON = """
import sys, urllib.request
seen = []

def reply(line):
    seen.append(line.strip())
    print(urllib.request.urlopen("https://shop.example.com/orders/1").read().decode(), "+".join(seen))
"""
NODE = """
import readline from "node:readline";
const [seen, streams] = [[], { input: process.stdin, output: process.stdout }];
async function reply(line) {
  seen.push(line);
  console.log(await (await fetch("https://shop.example.com/orders/1")).text(), seen.join("+"));
}
"""
PYTHON_LOOPS = {
    "input": 'while True:\n    reply(input("You: "))',
    "input until EOFError": """
        while True:
            try:
                reply(input("> "))
            except EOFError:
                break
    """,
    "input in a thread": """
        import asyncio
        async def main():
            while True:
                reply(await asyncio.to_thread(input, "You: "))
        asyncio.run(main())
    """,
    "lines of stdin": "for line in sys.stdin:\n    reply(line)",
}
NODE_LOOPS = {
    "question": """
        const lines = readline.promises.createInterface(streams);
        while (true) await reply(await lines.question("You: "));
    """,
    "question with a callback": """
        const lines = readline.createInterface(streams);
        const ask = () => lines.question("You: ", (line) => reply(line).then(ask));
        ask();
    """,
    "for await": "for await (const line of readline.createInterface(streams)) await reply(line);",
    "on line": 'readline.createInterface(streams).on("line", reply);',
    "on line with a prompt": """
        const lines = readline.createInterface(streams);
        lines.on("line", (line) => reply(line).then(() => lines.prompt())).on("close", () => process.exit(0));
        lines.prompt();
    """,
}
# Each of these reads one whole task, and is started again for the next.
COLLECTORS = {
    "lines of stdin": (["python3", "agent.py"], "reply('/'.join(line.strip() for line in sys.stdin))"),
    "input until EOFError": (
        ["python3", "agent.py"],
        """
        lines = []
        try:
            while True:
                lines.append(input())
        except EOFError:
            reply("/".join(lines))
        """,
    ),
    "lines after a banner": (
        ["python3", "agent.py"],
        "print('Ready.')\nreply('/'.join(line.strip() for line in sys.stdin))",
    ),
    "for await": (
        ["node", "agent.mjs"],
        """
        const lines = [];
        for await (const line of readline.createInterface(streams)) lines.push(line);
        await reply(lines.join("/"));
        """,
    ),
    "on close": (
        ["node", "agent.mjs"],
        """
        const lines = [];
        const reader = readline.createInterface(streams);
        reader.on("line", (line) => lines.push(line)).on("close", () => reply(lines.join("/")));
        """,
    ),
}


def write_agent(project, command, code):
    project.write(command[1], (PYTHON if command[1].endswith(".py") else NODE) + textwrap.dedent(code))


def answers(trial):
    return [turn["answer"] for turn in trial["turns"]]


def loop(name, node=None, marks=()):
    command, loops = ([NODES[node], "agent.mjs"], NODE_LOOPS) if node else (["python3", "agent.py"], PYTHON_LOOPS)
    return pytest.param(command, loops[name], id=f"{node or 'Python'}, {name}", marks=marks)


def every_loop(quick):
    """Each loop is marked as slow, unless its name and its Node are in `quick`."""
    loops = [(name, None) for name in PYTHON_LOOPS] + [(name, node) for node in NODES for name in NODE_LOOPS]
    return [loop(name, node, () if (name, node) in quick else pytest.mark.slow) for name, node in loops]


@pytest.mark.parametrize(("command", "code"), every_loop([("input", None), ("question", "Node 26")]))
def test_a_loop_is_recorded_and_tried_with_its_memory(project, tmp_path, command, code):
    write_agent(project, command, code)
    (tmp_path / "world.py").write_text("def handle(*request):\n    return 200, {}, b'paid'\n")
    project.run(f"record --then two --then three -- {' '.join(command)}", 0, world=tmp_path / "world.py", task="one")
    trial = project.json("replay --seed 1", 0)
    assert ([turn["task"] for turn in trial["turns"]], answers(trial)) == (TURNS, REMEMBERED)
    assert (trial["outcome"], trial["native"]["clock"], trial["hermetic"]) == ("answered", "virtual", True)


@pytest.mark.parametrize(
    ("command", "code"), [loop("lines of stdin"), loop("for await", "Node 26"), loop("on line", "Node 26")]
)
def test_a_loop_that_never_asks_is_tried_with_its_memory(project, command, code):
    write_agent(project, command, code)
    write_manifest(project, command, tasks=[TURNS])
    assert answers(project.json("replay --seed 1", 0)) == REMEMBERED


def test_a_loop_that_is_silent_for_a_turn_gets_the_next(project):
    command = ["python3", "agent.py"]
    write_agent(project, command, 'while True:\n    if (line := input()) != "two":\n        reply(line)')
    write_manifest(project, command, tasks=[TURNS])
    assert answers(project.json("replay --seed 1", 0)) == ["paid one", "", "paid one+three"]


@pytest.mark.parametrize(
    ("command", "code"),
    [
        pytest.param(*agent, id=name, marks=pytest.mark.slow if "node" in agent[0] else ())
        for name, agent in COLLECTORS.items()
    ],
)
def test_a_program_that_collects_lines_gets_the_end_of_its_task(project, command, code):
    write_agent(project, command, code)
    write_manifest(project, command, tasks=[["one\ntwo", "three"]])
    last_lines = [answer.splitlines()[-1] for answer in answers(project.json("replay --seed 1", 0))]
    assert last_lines == ["paid one/two", "paid three"]


@pytest.mark.parametrize(("command", "code"), [loop("input"), loop("question", "Node 26", pytest.mark.slow)])
def test_a_loop_that_dies_in_a_later_turn_has_crashed(project, command, code):
    is_python = command[0] == "python3"
    write_agent(project, command, code)
    dies = "len(seen) == 2 and sys.exit(7)" if is_python else "if (seen.length === 2) process.exit(7);"
    after = "seen.append(line.strip())" if is_python else "seen.push(line);"
    project.write(command[1], project.read(command[1]).replace(after, f"{after}; {dies}"))
    write_manifest(project, command, tasks=[TURNS])
    trial = project.json("replay --seed 1", 1)
    assert (answers(trial)[0], trial["cause"]) == ("paid one", "the agent exited with code 7")
