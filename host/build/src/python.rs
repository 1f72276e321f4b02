//! Builds Python components with the builder in `sdk/python`.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::embedded;
use crate::job::{Job, Made, succeed};
use crate::needs::{Need, command, output};

const SDK: &str = "sdk/python";
const PYTHON: &str = if cfg!(windows) { "python" } else { "python3" };
const IN_VENV: &str = if cfg!(windows) { "Scripts/python.exe" } else { "bin/python" };

pub fn need() -> Need {
    let python = Need::versioned(PYTHON, &[3, 10]);
    // Debian ships `venv` and `ensurepip` in a separate package.
    match python.ok && output(command(PYTHON).args(["-I", "-c", "import ensurepip, venv"])).is_none() {
        true => Need::unmet(
            PYTHON,
            format!("{} has no venv module", python.found),
            "sudo apt install python3-venv",
        ),
        false => python,
    }
}

pub fn build(job: &Job, entry: &Path) -> Result<Made> {
    need().require()?;
    let (forge, sdk) = (job.forge, job.scratch.path().join("sdk"));
    embedded::unpack(SDK, &sdk)?;
    // A virtual environment works only with the interpreter that made it, so its name depends on that.
    let base = output(command(PYTHON).args(["-I", "-c", "import sys; print(sys.base_prefix, sys.version)"]));
    let name = embedded::fingerprint([embedded::file("sdk/python/toolchain.txt"), &base.unwrap_or_default()]);
    let venv = forge.installed(&format!("python-{name}"), "the Python toolchain", |folder| {
        succeed(command(PYTHON).args(["-I", "-m", "venv"]).arg(folder), "making a virtual environment")?;
        let mut pip = Command::new(folder.join(IN_VENV));
        pip.args(["-I", "-m", "pip", "install", "--requirement"]).arg(sdk.join("toolchain.txt"));
        Ok(succeed(&mut pip, "installing the Python toolchain")?)
    })?;
    // `-I` isolates Python, so that a module of the project cannot replace one of the builder's.
    let start = "import runpy, sys; sys.path.insert(0, sys.argv.pop(1)); runpy.run_module('bulwark._builder', run_name='__main__', alter_sys=True)";
    let mut builder = Command::new(venv.join(IN_VENV));
    builder.args(["-I", "-c", start]).arg(&sdk).env("PYTHONPATH", &sdk);
    job.run_builder(&mut builder, entry, &forge.tools.join("python-cache"))
}
