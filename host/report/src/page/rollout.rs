//! Tells the user what merging a run's patch changes, and how to deploy its fixes.

use bulwark_core::Target;
use bulwark_core::target::{AgentProgram, Layer};
use bulwark_fix::FixResult;
use itertools::Itertools;

use super::Page;
use crate::command::SuggestedCommands;

/// Builds the deployment instructions. Returns `None` if the run has neither fixes nor edits.
pub fn rollout(target: &Target, result: &FixResult, commands: &SuggestedCommands) -> Option<Page> {
    let (stack, mut page) = (&result.stack, Page::new("To put the fixes to work"));
    if !stack.edits.is_empty() {
        let files = stack.edits.keys().join("`, `");
        page.text(format!("The edits to `{files}` take effect when the merged code is deployed."));
    }
    let unreachable = |fix: &Layer| {
        let tool = &target.non_http_endpoint(fix)?.name;
        Some(format!(
            "Shield cannot run `{}` on `{tool}`, which is not HTTP. Make that fix in the tool's code, as its postmortem says.",
            fix.label()
        ))
    };
    let unreachable: Vec<_> = stack.fixes.iter().filter_map(unreachable).collect();
    if !unreachable.is_empty() {
        page.text("Merging changes nothing for the agent, and shield does not start while a fix is bound to such a tool:");
        page.list(unreachable);
    } else if !stack.fixes.is_empty() {
        add_shield_steps(&mut page, target, result.proven, commands);
    }
    (!page.blocks.is_empty()).then_some(page)
}

fn add_shield_steps(page: &mut Page, target: &Target, is_proven: bool, commands: &SuggestedCommands) {
    let first =
        "Merging the fixes changes nothing by itself. They apply only while the agent runs behind shield.";
    if let (AgentProgram::Command(words), None) = (&target.agent.program, &target.agent.server) {
        page.text(format!("{first} Start it like this, with its task on stdin:"));
        page.commands([commands.shield_around(is_proven, target.agent.workdir.as_deref(), words)]);
    } else {
        page.text(format!("{first} Start shield as a server:"));
        page.commands([commands.shield(is_proven)]);
        page.text("For each task, the agent then opens a run with `POST /runs`, sends its requests to `/services/NAME` with the run's id in `Bulwark-Run`, and ends with `POST /runs/ID/close`. Shield listens on `127.0.0.1:5318`.");
    }
}
