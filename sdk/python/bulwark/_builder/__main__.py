"""The command line. Exit 0 and 2 come with a JSON report; anything else is the builder's own failure."""

import argparse
import json
import sys
from pathlib import Path
from typing import get_args

from bulwark._builder.build import Job, build
from bulwark._guest.plan import BuildError, Kind
from bulwark._guest.problems import one_line


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bulwark._builder", description=__doc__)
    parser.add_argument("--kind", choices=get_args(Kind), required=True)
    for name in "entry", "out", "wit", "wasi", "cache", "report":
        parser.add_argument(f"--{name}", type=Path, required=True)
    options = vars(parser.parse_args(arguments))
    destination: Path = options.pop("report")
    report: dict[str, object]
    try:
        built = build(Job(**options))
        report, code = {"inputs": [str(path) for path in built.inputs], "warnings": built.warnings}, 0
    except BuildError as error:
        report, code = {"error": one_line(str(error)), "hint": one_line(error.hint)}, 2
    destination.write_text(json.dumps(report), encoding="utf-8")
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
