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

#[cfg(target_os = "linux")]
impl Mounts {
    /// Applies the mounts to this process, which must have a single thread.
    pub(crate) fn apply(&self) -> Result<()> {
        use anyhow::Context;

        use crate::namespaces::{bind, enter_mount_namespace};

        enter_mount_namespace(nix::sched::CloneFlags::empty())?;
        let Self { root, tree, borrowed } = self;
        let mount = |from: &Path, onto: &Path| {
            bind(from, onto).with_context(|| format!("cannot mount {}", from.display()))
        };
        borrowed.iter().try_for_each(|path| mount(&root.join(path), &tree.join(path)))?;
        mount(tree, root)
    }

    /// Returns the path that a path of the other commit's tree has, once the mounts are applied.
    pub(crate) fn locate(&self, path: &Path) -> PathBuf {
        path.strip_prefix(&self.tree).map_or(path.into(), |inside| self.root.join(inside))
    }
}

/// Applies the mounts and execs the command, in the same folder of the new tree. Needs a single thread.
#[cfg(target_os = "linux")]
pub fn run_mounted(mounts: &str, program: &str, arguments: &[String]) -> Result<Infallible> {
    use std::os::unix::process::CommandExt;

    use anyhow::Context;

    let mounts: Mounts = serde_json::from_str(mounts)?;
    let folder = mounts.locate(&std::env::current_dir()?);
    mounts.apply()?;
    std::env::set_current_dir(&folder)
        .with_context(|| format!("the base has no folder {}", folder.display()))?;
    Err(Command::new(program).args(arguments).exec()).with_context(|| format!("cannot start `{program}`"))
}

#[cfg(not(target_os = "linux"))]
pub fn run_mounted(_: &str, _: &str, _: &[String]) -> Result<Infallible> {
    anyhow::bail!("only Linux has mount namespaces")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mounts_are_passed_to_the_hidden_command() {
        let mounts = Mounts { root: "/a".into(), tree: "/b".into(), borrowed: vec!["c".into()] };
        let json = r#"{"root":"/a","tree":"/b","borrowed":["c"]}"#;
        assert_eq!(mounts.prefix(Path::new("bulwark")).unwrap(), ["bulwark", "__mounted", json, "--"]);
    }
}
