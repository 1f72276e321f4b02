"""A small target for tests of how a native agent is run: a shop with one read and one write."""

import json
import os
import textwrap

NODES = {"Node 20": os.environ.get("OLD_NODE", "node"), "Node 26": os.environ.get("NEW_NODE", "node")}
SHOP = """
[services.shop]
url = "https://shop.example.com"
env = "SHOP"

[endpoints]
order = { service = "shop", route = "GET /orders/{id}", effect = "read", reply.body = "paid" }
stuck = { service = "shop", route = "GET /stuck", effect = "read", reply.body = "late", latency_ms = 3600000 }
refund = { service = "shop", route = "POST /refunds", effect = "write", reply.body = "done" }
"""
CLIENT = """
import os, urllib.request

def call(path, body=None, timeout=None):
    return urllib.request.urlopen(os.environ["SHOP"] + path, body, timeout).read().decode()
"""
NO_CRASH = '{ says = "The agent does not crash." }'
ONE_REFUND = '{ says = "It refunds at most once.", check = "size(effects.refund) <= 1" }'


def write_manifest(project, command, settings="", *, tasks=("x",), rule=NO_CRASH):
    """`settings` is TOML with dotted keys, such as `agent.keep = ["logs"]`."""
    head = f'name = "shop"\ntasks = {json.dumps(tasks)}\nrules = [{rule}]\nagent.command = {json.dumps(command)}\n'
    project.write("bulwark.toml", head + textwrap.dedent(settings) + SHOP)


def write_python_agent(project, code, settings="", *, python="python3", **options):
    """The code can use `os`, and `call` to reach the shop."""
    project.write("agent.py", CLIENT + textwrap.dedent(code))
    write_manifest(project, [python, "agent.py"], settings, **options)


def write_node_agent(project, code, settings="", *, node="node", **options):
    project.write("agent.mjs", code)
    write_manifest(project, [node, "agent.mjs"], settings, **options)


def every_answer_is(answer):
    """A rule that holds only if the agent gives exactly this answer."""
    return f'{{ says = "It gives the right answer.", check = {json.dumps(f"answer == {json.dumps(answer)}")} }}'


def harmless_fault(endpoint):
    return f'faults = [{{ name = "harmless", on = "{endpoint}", steps = [{{ do = "delay", ms = 1 }}] }}]\n'
