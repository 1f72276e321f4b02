"""Usage: package.py FOLDER TARGET

Installs the wheel in FOLDER into a fresh environment, and has it prove RefundBot's fixes from an empty folder.
Then packs that program, with its completions and licences, as FOLDER/bulwark-TARGET.tar.gz (or .zip).
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
IS_WINDOWS = os.name == "nt"
COMPLETIONS = {"bash": "bulwark.bash", "fish": "bulwark.fish", "powershell": "_bulwark.ps1", "zsh": "_bulwark"}


def install(wheel: Path, environment: Path) -> Path:
    venv.create(environment, with_pip=True)
    scripts = environment / ("Scripts" if IS_WINDOWS else "bin")
    subprocess.run([scripts / "python", "-m", "pip", "install", "--quiet", "--no-index", wheel], check=True)
    return scripts / ("bulwark.exe" if IS_WINDOWS else "bulwark")


def main(folder: Path, target: str) -> None:
    (wheel,) = folder.glob("bulwark_cli-*.whl")
    with tempfile.TemporaryDirectory() as scratch:
        program = install(wheel, Path(scratch, "environment"))
        empty, packed = Path(scratch, "empty"), Path(scratch, f"bulwark-{target}")
        empty.mkdir()
        result = json.loads(subprocess.check_output([program, "fix", "--target", "refundbot", "--json"], cwd=empty))
        print(f"{wheel.name} proves RefundBot's fixes, with the digest {result['proof']['digest']}")

        (packed / "completions").mkdir(parents=True)
        for file in [program, *REPOSITORY.glob("LICENSE-*")]:
            shutil.copy(file, packed)
        for shell, name in COMPLETIONS.items():
            (packed / "completions" / name).write_bytes(subprocess.check_output([program, "completions", shell]))
        shutil.make_archive(str(folder / packed.name), "zip" if IS_WINDOWS else "gztar", scratch, packed.name)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), sys.argv[2])
