//! Runs every search for attacks, and writes the rules and goals that they give.

use bulwark_common::http::Effect;
use bulwark_common::json::items;
use bulwark_core::event_id::event_id_pointer;
use itertools::Itertools;
use serde_json::json;

use super::plan::{ChosenAttack, Findings, Plan, SeenCall};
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
    choose_process_pack(&mut plan);
    // A manifest that lists faults gets the standard pack only by name.
    if has_standard_pack && !plan.manifest.get(&["faults"]).is_null() {
        let others = plan.manifest.get(&["packs"]);
        plan.manifest
            .set(&["packs"], [json!("standard")].iter().chain(items(&others)).unique().cloned().collect());
    }
    plan.found
}

/// Says what shows that the agent is a webhook, if anything does. The signs are signed requests, an
/// event's id in a task, and a word such as `hook` or `events` in its route.
fn sign_of_webhook(manifest: &DraftManifest) -> Option<String> {
    let request = Some(manifest.get(&["agent", "server", "request"])).filter(|request| !request.is_null())?;
    let route = request["route"].as_str().unwrap_or_default().to_lowercase();
    let is_hook =
        |word: &str| word.contains("hook") || ["event", "events", "callback", "callbacks"].contains(&word);
    if !request["sign"].is_null() {
        Some("its requests are signed".into())
    } else if let Some(pointer) = event_id_pointer(&manifest.tasks()) {
        Some(format!("its tasks have an event's id at `{pointer}`"))
    } else {
        route
            .split(|character: char| !character.is_alphanumeric())
            .any(is_hook)
            .then(|| "its route says so".into())
    }
}

/// Adds the faults of the process to a webhook, when its first write is recorded.
fn choose_process_pack(plan: &mut Plan) {
    let is_known = items(&plan.manifest.get(&["packs"])).any(|pack| pack == "process");
    let is_first =
        plan.manifest.writes().all(|(_, write)| write.is_new) && plan.manifest.writes().next().is_some();
    if let Some(sign) = sign_of_webhook(plan.manifest).filter(|_| is_first && !is_known) {
        let why = format!(
            "the agent is a webhook ({sign}), and a sender delivers an event again if it is in doubt"
        );
        plan.found.chosen.push(ChosenAttack { name: "the process pack".into(), why });
        plan.manifest.extend(&["packs"], [json!("process")]);
    }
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
