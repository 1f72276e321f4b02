//! The reports of where a source line came from, and of what an exported trace holds.

use bulwark_common::text::count;
use bulwark_publish::git::LineProvenance;

use super::blocks::{Block, ITEMS_LISTED, Page};
use crate::command::SuggestedCommands;
use crate::format;
use crate::otel::Readback;

/// Describes the commit that last changed a line, and the prompts recorded for that commit.
pub(crate) fn add_provenance(page: &mut Page, found: &LineProvenance) {
    let Some(commit) = &found.commit else { return page.text("This line is not committed.") };
    let (id, day) = (format::commit(&commit.id), commit.date.split('T').next().unwrap_or_default());
    page.text(format!("Commit {id}, by {} on {day}: {}", commit.author, commit.subject));
    for checkpoint in &found.checkpoints {
        let what = match checkpoint.prompts.len() {
            _ if !checkpoint.found => {
                "is not in this clone. Fetch `refs/entire/*`, or the branch `entire/checkpoints/v1`.".into()
            }
            0 => "holds no prompt.".into(),
            prompts => format!("holds {}:", count(prompts as u64, "prompt")),
        };
        page.text(format!("Its Entire checkpoint {} {what}", checkpoint.id));
        page.blocks.extend(checkpoint.prompts.iter().cloned().map(Block::Quote));
    }
}

pub fn provenance(found: &LineProvenance) -> Page {
    let mut page = Page::new(format!("{}:{}", found.file, found.line));
    page.add(Block::Quote(found.code.clone()));
    add_provenance(&mut page, found);
    page
}

pub fn readback(read: &Readback, commands: &SuggestedCommands) -> Page {
    let mut page = Page::new(format!("Trace {}", read.trace_id));
    let (spans, trials) = (count(read.spans, "span"), count(read.trials, "sampled trial"));
    page.text(format!("{spans}, with {trials}, of which {} failed.", read.failures.len()));
    page.list(read.failures.iter().map(|failure| {
        let fault = failure.fault.as_deref().unwrap_or("No fault");
        format!("{fault}, seed {}: {}", failure.seed, failure.rules.join(" "))
    }));
    let replayable = read.failures.iter().filter(|failure| failure.replayable).take(ITEMS_LISTED);
    page.commands(replayable.map(|failure| commands.replay(failure.fault.as_deref(), failure.seed, None)));
    page
}
