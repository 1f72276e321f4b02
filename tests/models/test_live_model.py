"""A real model in trials, under llama.cpp."""

import json

import pytest

from support.model_servers import KEY, llama

pytestmark = pytest.mark.slow

AGENT = """
    import os, sys, anthropic, httpx, openai

    try:
        weather = httpx.get("https://weather.example.com/today").raise_for_status().text
    except httpx.HTTPError:
        weather = "unknown"
    messages = [{"role": "user", "content": f"The weather is {weather}. {sys.stdin.read()}"}]
    base, key = os.environ["MODEL_URL"], os.environ["MODEL_API_KEY"]
    client = openai.OpenAI(base_url=base + "/v1", api_key=key)
    chunks = client.chat.completions.create(model="small", messages=messages, max_tokens=12, stream=True)
    print(repr("".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)))
    print(repr(client.responses.create(model="small", input=messages, max_output_tokens=16).output_text))
    claude = anthropic.Anthropic(base_url=base, api_key=key)
    print(repr(claude.messages.create(model="small", messages=messages, max_tokens=12).content[0].text))
"""


def test_all_three_apis_go_live_on_a_miss_and_replay_with_the_server_off(project, tmp_path):
    project.write("agent.py", AGENT)
    world = tmp_path / "world.py"
    world.write_text("def handle(*request):\n    return 200, {}, b'sunny'")
    key = {"MODEL_API_KEY": KEY}
    with llama() as url:
        variables = key | {"MODEL_URL": url}
        project.run("record -- python3 agent.py", 0, world=world, task="What should I wear?", env=variables)
        project.edit('key_env = "MODEL_API_KEY"', 'key_env = "MODEL_API_KEY", samples = 2')
        live = project.run("chaos --live --json --fault server-error --trials 5", 0, env=key)
    # Three requests in each of two conversations, twice each, less the three that were recorded.
    assert "Cost estimate" in live.stderr and "Made 9 live calls and kept 9 samples" in live.stderr
    assert json.loads(live.stdout)["faults"][0]["model_samples"] == 2

    again = project.run("chaos --live --json --fault server-error --trials 5", 0, env=key)
    assert "live call" not in again.stderr and json.loads(again.stdout)["faults"][0]["passed"] == 5
    replay = "replay --live --offline --fault server-error --tries 1"
    answers = [project.json(f"{replay} --seed {seed}", 0)["answer"] for seed in (0, 2, 1)]
    assert answers[0] == answers[1] != answers[2]
    assert all(len(line) > 2 for line in answers[0].splitlines())
    assert KEY not in project.on_disk()

    simulated = project.json("chaos --fault server-error --trials 5", 0)
    assert simulated["model"] == "simulated" and simulated["faults"][0]["passed"] == 5
