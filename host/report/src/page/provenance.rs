//! The reports of where a source line came from, and of what an exported trace holds.

use bulwark_common::text::count;
use bulwark_publish::git::LineProvenance;

use super::{Block, Page};
use crate::command::SuggestedCommands;
use crate::otel::Readback;

const COMMIT_CHARS: usize = 10;

/// Describes the commit that last changed a line, and the prompts recorded for that commit.
pub(crate) fn provenance_blocks(found: &LineProvenance) -> Vec<Block> {
    let Some(commit) = &found.commit else { return vec![Block::Text("This line is not committed.".into())] };
    let day = commit.date.split('T').next().unwrap_or_default();
    let mut blocks = vec![Block::Text(format!(
        "Commit {}, by {} on {day}: {}",
        &commit.id[..COMMIT_CHARS],
        commit.author,
        commit.subject
    ))];
    for checkpoint in &found.checkpoints {
        let what = match checkpoint.prompts.len() {
            _ if !checkpoint.found => {
                "is not in this clone. Fetch `refs/entire/*`, or the branch `entire/checkpoints/v1`.".into()
            }
            0 => "holds no prompt.".into(),
            prompts => format!("holds {}:", count(prompts as u64, "prompt")),
        };
        blocks.push(Block::Text(format!("Its Entire checkpoint {} {what}", checkpoint.id)));
        blocks.extend(checkpoint.prompts.iter().cloned().map(Block::Quote));
    }
    blocks
}

pub fn provenance(found: &LineProvenance) -> Page {
    let mut page = Page::new(format!("{}:{}", found.file, found.line));
    page.add(None, [Block::Quote(found.code.clone())].into_iter().chain(provenance_blocks(found)));
    page
}

pub fn readback(read: &Readback, commands: &SuggestedCommands) -> Page {
    let mut page = Page::new(format!("Trace {}", read.trace_id));
    let counts = format!(
        "{}, with {}, of which {} failed.",
        count(read.spans, "span"),
        count(read.trials, "sampled trial"),
        read.failures.len()
    );
    let failure_lines = read.failures.iter().map(|failure| {
        format!(
            "{}, seed {}: {}",
            failure.fault.as_deref().unwrap_or("No fault"),
            failure.seed,
            failure.rules.join(" ")
        )
    });
    let replayable = read.failures.iter().filter(|failure| failure.replayable).take(super::ITEMS_LISTED);
    let replays = replayable.map(|failure| commands.replay(failure.fault.as_deref(), failure.seed, None));
    page.add(None, [Block::Text(counts), Block::list(failure_lines), Block::Commands(replays.collect())]);
    page
}
