//! Runs every search for attacks, and writes the rules and goals that they give.

use bulwark_common::http::Effect;
use bulwark_common::json::items;
use itertools::Itertools;
use serde_json::json;

use super::plan::{Findings, Plan, SeenCall};
use super::{batch, job, login, model, reads};
use crate::manifest::{DraftManifest, task_value};
use crate::rules::RunCalls;

/// Adds the faults that fit the new endpoints. `given` is all the text that the agent had before its first call.
pub fn choose_attacks(manifest: &mut DraftManifest, runs: &[RunCalls], given: &str) -> Findings {
    let has_standard_pack = items(&manifest.get(&["faults"])).all(|fault| fault.get("group").is_some());
    let runs = runs
        .iter()
        .map(|run| run.iter().map(|(endpoint, call)| SeenCall::new(*endpoint, call)).collect_vec())
        .collect_vec();
    let mut plan = Plan { manifest, found: Findings::default() };
    login::choose(&mut plan, &runs);
    let is_write =
        |call: &SeenCall| plan.is_new(call, Effect::Write) && !plan.found.logins.contains(&call.endpoint);
    if runs.iter().flatten().any(is_write) {
        plan.use_fault(
            "error-after-commit",
            "the agent writes, and a write can land although its reply is an error",
        );
    }
    let flags = |call: &&SeenCall| {
        plan.is_new(call, Effect::Write)
            && call.reply["ok"] == true
            && !plan.found.logins.contains(&call.endpoint)
    };
    let flagged = runs
        .iter()
        .flatten()
        .filter(flags)
        .map(|call| plan.endpoint(call).name.clone())
        .unique()
        .collect_vec();
    if let Some(first) = flagged.first() {
        let why = format!("the reply of `{first}` has an `ok`, which can be false in a 200");
        plan.add_fault("error-with-200", why, vec![("use", json!("error-with-200")), ("on", json!(flagged))]);
    }
    batch::choose(&mut plan, &runs);
    job::choose(&mut plan, &runs, given);
    reads::choose(&mut plan, &runs, given);
    model::choose(&mut plan, &runs);
    // A manifest that lists faults gets the standard pack only by name.
    if has_standard_pack && !plan.manifest.get(&["faults"]).is_null() {
        let others = plan.manifest.get(&["packs"]);
        plan.manifest
            .set(&["packs"], [json!("standard")].iter().chain(items(&others)).unique().cloned().collect());
    }
    plan.found
}

impl Findings {
    /// Adds the rules and goals that go with the faults. `tasks` has one task for each run.
    pub fn add_checks(&self, manifest: &mut DraftManifest, tasks: &[Vec<String>]) {
        for (says, check) in self.rules.iter().unique() {
            manifest.push_table("rules", &[("says", json!(says)), ("check", json!(check))]);
        }
        for (task, check) in self.goals.iter().map(|(run, check)| (&tasks[*run], check)).unique() {
            manifest.push_table("goals", &[("task", task_value(task)), ("check", json!(check))]);
        }
    }
}
