//! Writes a goal for each recorded task, which requires every write that the task made.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde_json::{Value, json};

use crate::manifest::{DraftManifest, task_turns, task_value};
use crate::rules::{RunCalls, effective_calls};

/// How often each write must take effect, by the name of its endpoint.
type RequiredWrites = BTreeMap<String, usize>;

fn format_goal(needs: &RequiredWrites) -> String {
    needs.iter().map(|(name, times)| format!("size(effects.{name}) >= {times}")).join(" && ")
}

/// Parses a goal that this module wrote. Returns `None` for any other check, which is the user's own.
fn parse_goal(check: &Value) -> Option<RequiredWrites> {
    let part = |part: &str| {
        let (name, times) = part.strip_prefix("size(effects.")?.split_once(") >= ")?;
        let is_name = name.chars().all(|character| character.is_alphanumeric() || character == '_');
        Some((name.into(), times.parse().ok().filter(|_| is_name)?))
    };
    check.as_str()?.split(" && ").map(part).collect()
}

/// Returns the writes that both require, each with the smaller of its two counts.
fn common_writes(one: RequiredWrites, other: &RequiredWrites) -> RequiredWrites {
    one.iter().filter_map(|(name, times)| Some((name.clone(), *times.min(other.get(name)?)))).collect()
}

fn writes_in_run(manifest: &DraftManifest, run: &RunCalls) -> RequiredWrites {
    let counts =
        manifest.writes().map(|(index, own)| (own.name.clone(), effective_calls(run, index, own).len()));
    counts.filter(|(_, times)| *times > 0).collect()
}

/// Writes what every task requires to `goal`, and the rest to `[[goals]]`. `tasks` has one task for each run.
/// `clean` scrubs a task in the same way as the manifest's `tasks` were scrubbed.
pub fn add_goals(
    manifest: &mut DraftManifest,
    tasks: &[Vec<String>],
    runs: &[RunCalls],
    clean: impl Fn(Vec<String>) -> Vec<String>,
) {
    let (goal, listed) = (manifest.get(&["goal"]), manifest.tasks());
    let entries = manifest.get(&["goals"]).as_array().cloned().unwrap_or_default();
    let read = |entry: &Value| Some((clean(task_turns(&entry["task"])?), entry["check"].clone()));
    let mut goals: Vec<_> = entries.iter().filter_map(read).collect();
    if let Some(common) = if goal.is_null() { Some(RequiredWrites::new()) } else { parse_goal(&goal) } {
        let needs_of = |task: &Vec<String>| {
            let own_runs = tasks.iter().zip(runs).filter(|(own, _)| *own == task);
            let recorded = own_runs.map(|(_, run)| writes_in_run(manifest, run));
            let earlier =
                goals.iter().filter(|(own, _)| own == task).filter_map(|(_, check)| parse_goal(check));
            let required = recorded.reduce(|one, other| common_writes(one, &other));
            required.unwrap_or_else(|| common.clone().into_iter().chain(earlier.flatten()).collect())
        };
        let all: Vec<RequiredWrites> = listed.iter().map(needs_of).collect();
        let shared = all.iter().skip(1).fold(all.first().cloned().unwrap_or_default(), common_writes);
        goals.retain(|(_, check)| parse_goal(check).is_none());
        let more = listed.into_iter().zip(all).filter(|(_, needs)| *needs != shared);
        goals.extend(more.map(|(task, needs)| (task, json!(format_goal(&needs)))));
        if shared.is_empty() {
            manifest.remove("goal");
        } else {
            manifest.set(&["goal"], json!(format_goal(&shared)));
        }
    }
    let tables: Vec<_> =
        goals.into_iter().map(|(task, check)| [("task", task_value(&task)), ("check", check)]).collect();
    if !tables.iter().map(|[(_, task), (_, check)]| json!({"task": task, "check": check})).eq(entries) {
        manifest.remove("goals");
        tables.iter().for_each(|table| manifest.push_table("goals", table));
    }
}
