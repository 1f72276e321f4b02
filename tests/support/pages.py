"""Runs the commands on the manual's pages as a reader would, and checks the output that the pages show."""

import os
import re
import subprocess

from support.project import REPOSITORY

DOCS = REPOSITORY / "docs"
END_OF_BLOCK = "<end of block>"


def follow(pages, variables):
    """Runs the pages' `sh` blocks in one shell, from the top of the repository, and gives what each block printed.

    Each line of a `text` block must be in what the `sh` block before it printed. Spacing does not count, and `…` stands
    for any text. `variables` are added to the shell's environment.
    """
    blocks = [block for page in pages for block in re.findall(r"```(sh|text)\n(.*?)```", page.read_text(), re.DOTALL)]
    script = "".join(f"{code}echo '{END_OF_BLOCK}'\n" for kind, code in blocks if kind == "sh")
    ran = subprocess.run(
        ["bash", "-c", script],
        cwd=REPOSITORY,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    outputs, printed = iter(ran.stdout.split(END_OF_BLOCK)), []
    for kind, block in blocks:
        if kind == "sh":
            printed.append(next(outputs))
            continue
        for line in block.splitlines():
            pattern = ".*".join(re.escape(" ".join(part.split())) for part in line.split("…"))
            assert re.search(pattern, " ".join(printed[-1].split())), f"Not printed: {line}\n{printed[-1]}"
    return printed
