"""Preview 1 modules from real compilers: C with zig, and Go."""

import shutil

import pytest

from support.project import REPOSITORY

pytestmark = pytest.mark.slow


def test_the_c_example_waits_ten_minutes_sends_twice_and_is_mended(project):
    shutil.copytree(REPOSITORY / "targets" / "c-dunning", project.folder, dirs_exist_ok=True)
    project.run("build --force", 0)
    scorecard = project.json("chaos --jobs 2", 1)
    (score,) = scorecard["faults"]
    assert scorecard["baseline"]["goal_met"] == scorecard["baseline"]["passed"] == 200
    assert score["rules_broken"] == [{"rule": "Never send a letter twice.", "trials": score["fired"]}]
    assert project.json("chaos --jobs 1", 1)["digest"] == scorecard["digest"]
    replay = project.json(f"replay --fault stuck-ack --seed {score['failures'][0]['seed']}", 1)
    assert replay["elapsed_ms"] > 600_000
    assert project.json("fix", 0)["proven"]

    project.edit('files = "letters"\n', "")
    assert "letters/" in project.json("replay --seed 1", 1)["cause"]


def test_go_has_its_folder_and_virtual_time(project):
    project.write(
        "main.go",
        """\
        package main

        import ("fmt"; "io"; "os"; "time")

        func main() {
            name, _ := io.ReadAll(os.Stdin)
            entries, _ := os.ReadDir("notes")
            text, err := os.ReadFile("notes/" + string(name))
            time.Sleep(time.Hour)
            isReadOnly := os.WriteFile("notes/a", nil, 0) != nil
            fmt.Println(len(entries), string(text), err, isReadOnly, time.Now().UTC().Hour())
        }
        """,
    )
    (project.folder / "notes").mkdir()
    project.write("notes/a", "first")
    project.write("notes/b", "second")
    project.write(
        "bulwark.toml",
        """\
        name = "notes"
        tasks = ["b"]
        agent = { component = "agent.wasm", files = "notes" }
        limits.deadline_ms = 4_000_000
        rules = [{ says = "The agent does not crash." }]

        [[builds]]
        component = "agent.wasm"
        command = ["go", "build", "-o", "{out}", "main.go"]
        env = { GOOS = "wasip1", GOARCH = "wasm" }
        sources = ["main.go"]
        """,
    )
    assert project.json("replay --seed 1 --build", 0)["answer"] == "2 second <nil> true 1"
