//! Builds Python components with the builder in `sdk/python`.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::embedded;
use crate::job::{BuildJob, BuildOutput, run_checked};
use crate::requirements::{BuildRequirement, command, stdout_of};

const SDK: &str = "sdk/python";
const PYTHON: &str = if cfg!(windows) { "python" } else { "python3" };
const VENV_PYTHON: &str = if cfg!(windows) { "Scripts/python.exe" } else { "bin/python" };

pub fn requirement() -> BuildRequirement {
    let python = BuildRequirement::program_with_version(PYTHON, &[3, 10]);
    // Debian ships `venv` and `ensurepip` in a separate package.
    if python.ok && stdout_of(command(PYTHON).args(["-I", "-c", "import ensurepip, venv"])).is_none() {
        let found = format!("{} has no venv module", python.found);
        return BuildRequirement::unmet(PYTHON, found, "sudo apt install python3-venv");
    }
    python
}

pub fn build(job: &BuildJob, entry: &Path) -> Result<BuildOutput> {
    requirement().require()?;
    let sdk = job.scratch.path().join("sdk");
    embedded::unpack(SDK, &sdk)?;
    // A virtual environment works only with the interpreter that made it, so its name depends on that.
    let base =
        stdout_of(command(PYTHON).args(["-I", "-c", "import sys; print(sys.base_prefix, sys.version)"]));
    let name = embedded::short_hash([embedded::file("sdk/python/toolchain.txt"), &base.unwrap_or_default()]);
    let venv = job.builder.ensure_installed(&format!("python-{name}"), "the Python toolchain", |folder| {
        run_checked(command(PYTHON).args(["-I", "-m", "venv"]).arg(folder), "making a virtual environment")?;
        let mut pip = Command::new(folder.join(VENV_PYTHON));
        pip.args(["-I", "-m", "pip", "install", "--requirement"]).arg(sdk.join("toolchain.txt"));
        Ok(run_checked(&mut pip, "installing the Python toolchain")?)
    })?;
    // `-I` isolates Python, so that a module of the project cannot replace one of the builder's.
    let start = "import runpy, sys; sys.path.insert(0, sys.argv.pop(1)); runpy.run_module('bulwark._builder', run_name='__main__', alter_sys=True)";
    let mut builder = Command::new(venv.join(VENV_PYTHON));
    builder.args(["-I", "-c", start]).arg(&sdk).env("PYTHONPATH", &sdk);
    job.run_builder(&mut builder, entry, &job.builder.tools.join("python-cache"))
}
