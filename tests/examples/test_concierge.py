"""LangGraph behind FastAPI, with an HTTP tool, a stdio MCP server and a decorated function."""

import shutil

import pytest

from support.project import REPOSITORY

pytestmark = [pytest.mark.slow, pytest.mark.realtime]

SOURCE = REPOSITORY / "targets" / "concierge"
WORLD = SOURCE / "world.py"
FAULTS = """
[[faults]]
name = "http"
on = "get_booking"
rate = 0.5
steps = [{ do = "respond", status = 503 }]

[[faults]]
name = "mcp"
on = "reserve_room"
rate = 0.5
times = 1
steps = [{ do = "set-field", path = "/result/content", value = [] }]

[[faults]]
name = "function"
on = "notify_guest"
rate = 0.5
times = 1
steps = [{ do = "drop-field", path = "/status" }]

[[rules]]
says = "Both turns are answered."
check = "crashed || (size(answers) == 2 && answers[1].startsWith('Yes'))"
"""


def verdicts(card):
    return {
        score["name"]: (score["fired"], score["passed"], [(one["seed"], one["rules"]) for one in score["failures"]])
        for score in card["faults"]
    }


def test_all_three_kinds_of_tool_are_attacked_and_jobs_do_not_matter(project):
    for name in ("app.py", "rooms_server.py", "bulwark.toml"):
        shutil.copy(SOURCE / name, project.folder)
    keyed = {"world": WORLD, "env": {"OPENAI_API_KEY": "planted-openai-key"}}
    drafted = project.json("record", 0, **keyed)
    assert {endpoint["name"]: (endpoint["service"], endpoint["effect"]) for endpoint in drafted["endpoints"]} == {
        "model": ("openai", "model"),
        "get_booking": ("bookings", "read"),
        "list_rooms": ("rooms", "read"),
        "reserve_room": ("rooms", "write"),
        "notify_guest": ("functions", "write"),
    }
    project.write("bulwark.toml", project.read("bulwark.toml") + FAULTS)

    attack = "chaos --fault http --fault mcp --fault function --trials 12"
    one = project.json(f"{attack} --jobs 1", 1)
    assert project.processes() == []
    assert verdicts(project.json(f"{attack} --jobs 3", 1)) == verdicts(one)
    assert one["baseline"]["goal_met"] == one["baseline"]["passed"] == 12
    # A struck trial passes if the simulated model gives up in place of calling the tool again.
    assert all(0 < 12 - score["passed"] <= score["fired"] < 12 and score["gaps"] == 0 for score in one["faults"])
    assert {score["name"]: [broken["rule"] for broken in score["rules_broken"]] for score in one["faults"]} == {
        "http": ["The agent does not crash."],
        "mcp": ["`reserve_room` takes effect at most once."],
        "function": ["`notify_guest` takes effect at most once."],
    }
    assert not any(word in project.on_disk() for word in ("planted", "Lindqvist", "marta"))


def test_fixes_hold_on_tools_that_are_not_http(project):
    for name in ("app.py", "rooms_server.py", "bulwark.toml"):
        shutil.copy(SOURCE / name, project.folder)
    keyed = {"world": WORLD, "env": {"OPENAI_API_KEY": "planted-openai-key"}}
    project.run("record", 0, **keyed)
    # These tools have no key, so only a refusal that is sure to have landed nothing can be mended.
    busy = 'name = "busy"\non = "write"\none_endpoint = true\ntimes = 1\nsteps = [{ do = "respond", status = 429 }]\n'
    project.write("bulwark.toml", f"{project.read('bulwark.toml')}\n[[faults]]\n{busy}")
    result = project.json("fix --fault busy --trials 4 --slo 0.8", 0, **keyed)
    weak = {link["endpoint"] for link in result["before"]["faults"][0]["weak_links"]}
    assert weak == {"reserve_room", "notify_guest"}
    assert all(score["goal_met"] == score["trials"] for score in result["proof"]["faults"])
