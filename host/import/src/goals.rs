//! Writes a goal for each recorded task, which requires every write that the task made.

use std::collections::BTreeMap;

use bulwark_common::http::Effect;
use serde_json::{Value, json};

use crate::Manifest;
use crate::manifest::{task_value, turns};
use crate::rules::{Run, effects};

/// How often each write must take effect, by the name of its endpoint.
type Needs = BTreeMap<String, usize>;

fn written(needs: &Needs) -> String {
    let parts: Vec<_> =
        needs.iter().map(|(name, times)| format!("size(effects.{name}) >= {times}")).collect();
    parts.join(" && ")
}

/// Parses a goal that this module wrote. Returns `None` for any other check, which is the user's own.
fn read(check: &Value) -> Option<Needs> {
    let part = |part: &str| {
        let (name, times) = part.strip_prefix("size(effects.")?.split_once(") >= ")?;
        let is_name = name.chars().all(|character| character.is_alphanumeric() || character == '_');
        Some((name.into(), times.parse().ok().filter(|_| is_name)?))
    };
    check.as_str()?.split(" && ").map(part).collect()
}

/// Returns the writes that both require, each with the smaller of its two counts.
fn least(one: Needs, other: &Needs) -> Needs {
    one.into_iter()
        .filter_map(|(name, times)| Some((times.min(*other.get(&name)?), name)))
        .map(|(times, name)| (name, times))
        .collect()
}

fn seen_in(manifest: &Manifest, run: &Run) -> Needs {
    let writes =
        manifest.endpoints.iter().enumerate().filter(|(_, endpoint)| endpoint.effect == Effect::Write);
    let counts = writes.map(|(index, endpoint)| (endpoint.name.clone(), effects(run, index, endpoint).len()));
    counts.filter(|(_, times)| *times > 0).collect()
}

/// Writes what every task requires to `goal`, and the rest to `[[goals]]`. `tasks` has one task for each run.
/// `clean` scrubs a task in the same way as the manifest's `tasks` were scrubbed.
pub fn add(
    manifest: &mut Manifest,
    tasks: &[Vec<String>],
    runs: &[Run],
    clean: impl Fn(Vec<String>) -> Vec<String>,
) {
    let (goal, listed) = (manifest.get(&["goal"]), manifest.tasks());
    let entries = manifest.get(&["goals"]).as_array().cloned().unwrap_or_default();
    let mut goals: Vec<_> = entries
        .iter()
        .filter_map(|entry| Some((clean(turns(&entry["task"])?), entry["check"].clone())))
        .collect();
    if let Some(common) = if goal.is_null() { Some(Needs::new()) } else { read(&goal) } {
        let needs_of = |task: &Vec<String>| {
            let recorded =
                tasks.iter().zip(runs).filter(|(own, _)| *own == task).map(|(_, run)| seen_in(manifest, run));
            let earlier =
                goals.iter().filter(|(own, _)| own == task).filter_map(|(_, check)| read(check)).flatten();
            recorded
                .reduce(|one, other| least(one, &other))
                .unwrap_or_else(|| common.clone().into_iter().chain(earlier).collect())
        };
        let all: Vec<Needs> = listed.iter().map(needs_of).collect();
        let shared = all.iter().skip(1).fold(all.first().cloned().unwrap_or_default(), least);
        goals.retain(|(_, check)| read(check).is_none());
        let more = listed.into_iter().zip(all).filter(|(_, needs)| *needs != shared);
        goals.extend(more.map(|(task, needs)| (task, json!(written(&needs)))));
        match shared.is_empty() {
            true => manifest.remove("goal"),
            false => manifest.set(&["goal"], json!(written(&shared))),
        }
    }
    let tables: Vec<_> =
        goals.into_iter().map(|(task, check)| [("task", task_value(&task)), ("check", check)]).collect();
    if !tables.iter().map(|[(_, task), (_, check)]| json!({"task": task, "check": check})).eq(entries) {
        manifest.remove("goals");
        tables.iter().for_each(|table| manifest.push_table("goals", table));
    }
}
