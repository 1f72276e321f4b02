//! Finds out how this system can isolate a program.

use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Result, anyhow, ensure};
use bulwark_common::temp::TempFolder;

use crate::{Isolation, Program, Sandbox, Settings};

fn try_isolation(supervisor: &Path, isolation: Isolation) -> Result<Isolation> {
    ensure!(cfg!(target_os = "linux"), "only Linux can isolate a program");
    let temporary = TempFolder::new("probe")?;
    let folder = temporary.path().canonicalize()?;
    let settings =
        Settings { isolation, workdir: folder.clone(), folder, ports: vec![1024], ..Default::default() };
    let (sandbox, _) = Sandbox::open(supervisor, &settings)?;
    let command = ["/bin/sh", "-c", ": >file"].map(String::from).into();
    let status =
        sandbox.spawn(&Program { command, environment: Vec::new() }, |_| Vec::new())?.0.wait_blocking()?;
    ensure!(status.success(), "a program cannot write in its own folder");
    Ok(isolation)
}

/// Returns the strongest isolation that works here, which it tries once. The error says why none does.
pub fn best_isolation(supervisor: &Path) -> Result<Isolation> {
    static FOUND: OnceLock<Result<Isolation, String>> = OnceLock::new();
    let find = || {
        try_isolation(supervisor, Isolation::Namespaces).or_else(|first| {
            try_isolation(supervisor, Isolation::Landlock).map_err(|second| {
                let (first, second) = (format!("{first:#}"), format!("{second:#}"));
                if first == second { first } else { format!("{first}; {second}") }
            })
        })
    };
    FOUND.get_or_init(find).clone().map_err(|cause| anyhow!(cause))
}
