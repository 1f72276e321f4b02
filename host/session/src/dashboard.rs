//! Loads the targets that the dashboard offers.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use bulwark_common::InputError;
use bulwark_core::target::MANIFEST;
use bulwark_dashboard::ServedTarget;
use bulwark_runner::packs;

use crate::{machine, targets};

/// Loads the named targets. With none named, it takes this folder's, or else the built-in ones.
pub fn served_targets(named: &[PathBuf], is_public: bool) -> Result<Vec<ServedTarget>> {
    let paths: Vec<PathBuf> = match named {
        [] if Path::new(MANIFEST).exists() => vec![".".into()],
        [] => targets::BUILT_IN.iter().map(|(name, _)| name.into()).collect(),
        named => named.into(),
    };
    let (simulator, mut served) = (machine::simulator()?, Vec::<ServedTarget>::new());
    for path in paths {
        let (simulator, own_path) = (simulator.clone(), path.clone());
        let load = move |packs: &[PathBuf]| {
            let target = packs::load_target(&simulator, Some(targets::find(&own_path)?), packs)?;
            if is_public && !target.is_sandboxed() {
                let problem = "runs a native program, and `--public` allows only components";
                bail!(InputError::new(format!("`{}` {problem}", target.name)));
            }
            Ok(Arc::new(target))
        };
        let target = load(&[])?;
        let name = &target.name;
        if served.iter().any(|other| other.name() == *name) {
            bail!(
                InputError::new(format!("two of the targets are called `{name}`, and runs are kept by name"))
                    .hint("change `name` in one of their manifests")
            );
        }
        let own_path = path.clone();
        let read_name = Box::new(move || targets::name_of(&own_path).ok());
        served.push(ServedTarget::new(&target, path, Box::new(load), read_name));
    }
    Ok(served)
}
