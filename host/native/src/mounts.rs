//! Runs a command that sees another commit in place of the working tree, by way of a mount namespace.
//!
//! Every path into the repository then leads to that commit's files, however an install or a link spells it.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Result;
use serde::{Deserialize, Serialize};

/// The hidden subcommand that must call [`run_mounted`].
pub const MOUNTED_COMMAND: &str = "__mounted";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Mounts {
    /// The working tree.
    pub root: PathBuf,
    /// The folder that is mounted over the working tree.
    pub tree: PathBuf,
    /// Paths from the root that stay as the working tree has them. `tree` has an empty file or folder at each.
    pub borrowed: Vec<PathBuf>,
}

impl Mounts {
    /// Returns the arguments that run a command with these mounts. `supervisor` is Bulwark's own program.
    pub fn prefix(&self, supervisor: &Path) -> Result<Vec<String>> {
        let mounts = serde_json::to_string(self)?;
        Ok(vec![supervisor.to_string_lossy().into(), MOUNTED_COMMAND.into(), mounts, "--".into()])
    }

    /// Tests whether this system lets a command run with these mounts.
    pub fn are_allowed(&self, supervisor: &Path) -> Result<bool> {
        let words = self.prefix(supervisor)?;
        let mut command = Command::new(supervisor);
        command.args(&words[1..]).args(["/bin/sh", "-c", ":"]).current_dir("/").stderr(Stdio::null());
        Ok(command.status()?.success())
    }
}

/// Applies the mounts and execs the command, in the same folder of the new tree. Needs a single thread.
#[cfg(target_os = "linux")]
pub fn run_mounted(mounts: &str, program: &str, arguments: &[String]) -> Result<Infallible> {
    use std::os::unix::process::CommandExt;

    use anyhow::Context;
    use nix::mount::{MsFlags, mount};

    let Mounts { root, tree, borrowed } = serde_json::from_str(mounts)?;
    let folder = std::env::current_dir()?;
    let folder = folder.strip_prefix(&tree).map_or(folder.clone(), |inside| root.join(inside));
    crate::isolation::enter_namespace(nix::sched::CloneFlags::CLONE_NEWNS, "mount")?;
    // Without this, the mounts could spread to the user's own view of the files.
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)?;
    let bind = |from: &Path, onto: &Path| {
        mount(Some(from), onto, None::<&str>, MsFlags::MS_BIND | MsFlags::MS_REC, None::<&str>)
            .with_context(|| format!("cannot mount {}", from.display()))
    };
    borrowed.iter().try_for_each(|path| bind(&root.join(path), &tree.join(path)))?;
    bind(&tree, &root)?;
    std::env::set_current_dir(&folder)
        .with_context(|| format!("the base has no folder {}", folder.display()))?;
    Err(Command::new(program).args(arguments).exec()).with_context(|| format!("cannot start `{program}`"))
}

#[cfg(not(target_os = "linux"))]
pub fn run_mounted(_: &str, _: &str, _: &[String]) -> Result<Infallible> {
    anyhow::bail!("only Linux has mount namespaces")
}
