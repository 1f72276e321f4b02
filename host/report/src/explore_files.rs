//! The files of an `explore` run. Each finding is a pack of one fault, for `replay`, `fix` and `check`.

use std::path::Path;

use anyhow::Result;
use bulwark_core::Target;
use bulwark_core::fault::Fault;
use bulwark_explore::ExploreReport;
use bulwark_manifest::pack_text;
use bulwark_store::run_files::{EXPLORATION, Files, finding_path, json};

use crate::command::SuggestedCommands;

/// Builds the run's files, and fills in each finding's commands and its pack's path under `run_folder`.
pub fn files(
    target: &Target,
    exploration: &mut ExploreReport,
    commands: &SuggestedCommands,
    run_folder: &Path,
) -> Result<Files> {
    let mut files = Files::new();
    for finding in &mut exploration.findings {
        let is_clean = finding.parts.is_empty();
        let pack = (!is_clean).then(|| run_folder.join(finding_path(&finding.name)));
        let commands = commands.with_packs(pack.as_slice());
        finding.replay = commands.replay((!is_clean).then_some(&finding.name), finding.seed, None);
        finding.fix = commands.fix();
        finding.pack = pack.map(|pack| pack.to_string_lossy().into_owned());
        files.extend(finding.fault().map(|fault| (finding_path(&fault.name), pack_toml(target, &fault))));
    }
    files.insert(EXPLORATION.into(), json(exploration)?);
    Ok(files)
}

fn pack_toml(target: &Target, fault: &Fault) -> String {
    format!(
        "# Each part strikes exactly where its `at` says. To keep this fault, copy the file into the target's faults/ folder.\n{}",
        pack_text::render(target, &[fault])
    )
}
