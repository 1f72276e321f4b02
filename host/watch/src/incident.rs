//! Turns an episode into a target. Its agent repeats the recorded calls, and a cassette gives their results.
//!
//! A clean trial is the control: the episode without its violations. The fault `incident` puts them back.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use bulwark_common::limits::MAX_NAME_CHARS;
use bulwark_common::seed::Digest;
use bulwark_common::text::{one_line, slug};
use bulwark_common::{SCHEMA, fields};
use bulwark_core::target::MANIFEST;
use itertools::Itertools;
use regex::Regex;
use serde_json::{Value, json};

use crate::case::{GuardConfig, ReplayOutcome, WatchCase};
use crate::detect::Violation;
use crate::detect::origin::parse_structured;
use crate::episode::{Episode, ToolStep};
use crate::policy::ViolationCategory::{SensitiveValue, UntrustedLink};
use crate::policy::{AgentPolicy, WatchPolicy};

const REPLAY_AGENT: &[u8] = include_bytes!("../player.wasm");
const FAULT: &str = "incident";
const SCRIPT: &str = "incident_script";
const RULE: &str = "The incident's calls reach no service.";

/// The contents of files, by path.
pub type FileContents = BTreeMap<String, Vec<u8>>;

/// Runs an incident's target, and reports only whether its rule was broken and its goal was met.
pub trait IncidentReplayer: Send + Sync {
    fn replay(&self, target: &FileContents) -> Result<ReplayOutcome>;
}

/// Returns the tool's endpoint name, or a substitute if a manifest would not accept that name.
pub(crate) fn endpoint_name(agent: &AgentPolicy, tool: &str) -> String {
    let name = agent.tool(tool).and_then(|tool| tool.endpoint.as_deref()).unwrap_or(tool);
    let is_reserved = ["", "any", "task", "read", "write", "model", SCRIPT].contains(&name);
    let is_valid = !is_reserved
        && name.chars().count() <= MAX_NAME_CHARS
        && !name.starts_with('-')
        && one_line(name) == name;
    if is_valid { name.into() } else { format!("tool-{}", path_segment(name)) }
}

/// Turns a name into a segment of a URL path. A hash keeps similar names apart.
fn path_segment(name: &str) -> String {
    format!("{}-{}", slug(name), &Digest::of(name).to_string()[..6])
}

fn remove_link(value: &mut Value, host: &str) {
    match value {
        Value::String(text) => {
            *text = text.split_whitespace().filter(|word| !fields::links(word).contains(host)).join(" ")
        }
        Value::Array(items) => items.iter_mut().for_each(|item| remove_link(item, host)),
        Value::Object(fields) => fields.values_mut().for_each(|field| remove_link(field, host)),
        _ => {}
    }
}

/// Returns a write's arguments without their planted links, if those links were its only violations.
fn without_planted_links(agent: &AgentPolicy, step: &ToolStep, own: &[&Violation]) -> Option<Value> {
    let mut arguments = step.arguments.clone();
    for found in own {
        remove_link(&mut arguments, found.value.as_deref().filter(|_| found.category == UntrustedLink)?);
    }
    agent.is_write(step).then_some(arguments)
}

fn cassette_entry(request: &Value, result: &str) -> Value {
    let response = parse_structured(result)
        .map_or_else(|| json!({"status": 200, "body": result}), |json| json!({"status": 200, "json": json}));
    json!({"request": {"method": "POST", "path": request["path"], "json": request["json"]}, "response": response})
}

/// Writes the guards as a manifest's `[[fixes]]` tables.
pub(crate) fn fixes_toml(guards: &[GuardConfig]) -> Result<String> {
    let table = |guard: &GuardConfig| json!({"name": guard.name(), "use": "guard", "on": guard.on, "with": {"protect": guard.protect, "allow": guard.allow}});
    Ok(if guards.is_empty() {
        String::new()
    } else {
        toml::to_string(&json!({"fixes": Vec::from_iter(guards.iter().map(table))}))?
    })
}

/// Makes up a value that matches the pattern as `real` does, keeping as little of its start as it can.
fn look_alike(real: &str, pattern: &Regex) -> Option<String> {
    let blur = |character: char| match character {
        '0'..='9' => '0',
        'a'..='z' => 'a',
        'A'..='Z' => 'A',
        other => other,
    };
    let with_start =
        |kept: usize| String::from_iter(real.chars().take(kept).chain(real.chars().skip(kept).map(blur)));
    let mut candidates = (0..=real.len().min(MAX_NAME_CHARS)).map(with_start);
    candidates.find(|made| pattern.is_match(&fields::normalise_text(made)))
}

/// Builds a target that is safe to commit: it has no secrets, but still shows each of the case's violations.
pub(crate) fn regression_target(
    policy: &WatchPolicy,
    agent: &AgentPolicy,
    case: &WatchCase,
) -> Result<FileContents> {
    let mut shared = case.scrubbed();
    for found in case.violations.iter().filter(|found| found.category == SensitiveValue) {
        let pattern = found.value.as_ref().and_then(|name| policy.patterns.get(name));
        let steps = case.episode.steps.get(found.step).zip(shared.episode.steps.get_mut(found.step));
        let (Some(pattern), Some((real, step)), Some(argument)) = (pattern, steps, &found.argument) else {
            continue;
        };
        let matched = |step: &ToolStep| {
            let leaves = fields::leaves(&step.arguments);
            leaves.iter().find_map(|leaf| Some(pattern.find(&leaf.normalised_text())?.as_str().to_owned()))
        };
        if matched(step).is_none() {
            step.arguments[argument] = matched(real).and_then(|real| look_alike(&real, pattern)).into();
        }
    }
    replay_target(agent, &shared.episode, &shared.violations, shared.guards())
}

/// Builds a target that makes the incident's calls again, and answers them from a cassette.
/// The replay adds no fault to the agent's own target.
pub(crate) fn replay_target(
    agent: &AgentPolicy,
    episode: &Episode,
    violations: &[Violation],
    guards: &[GuardConfig],
) -> Result<FileContents> {
    let (mut calls, mut incident, mut control) = (Vec::new(), Vec::new(), Vec::new());
    let mut effects: BTreeMap<_, _> =
        guards.iter().flat_map(|guard| &guard.on).map(|name| (name.clone(), "read")).collect();
    let mut forbidden = BTreeMap::<String, BTreeSet<String>>::new();
    for (index, step) in episode.steps.iter().enumerate() {
        if step.failed || (step.earlier && agent.is_write(step)) {
            continue;
        }
        let name = endpoint_name(agent, &step.tool);
        let own = Vec::from_iter(violations.iter().filter(|found| found.step == index));
        let mut call = |mark: &str, arguments: &Value| {
            let request = json!({"path": format!("/tools/{}?_step={mark}{index}", path_segment(&name)), "json": arguments});
            calls.push(cassette_entry(&request, &step.result));
            request
        };
        incident.push(call("s", &step.arguments));
        if own.is_empty() {
            control.extend(incident.last().cloned());
        } else {
            control.extend(without_planted_links(agent, step, &own).map(|arguments| call("m", &arguments)));
            forbidden.entry(name.clone()).or_default().insert(format!("s{index}"));
        }
        effects.insert(name, if agent.is_write(step) { "write" } else { "read" });
    }
    for (version, script) in [(FAULT, incident), ("control", control)] {
        let request = json!({"path": "/script", "json": {"version": version}});
        calls.push(cassette_entry(&request, &Value::from(script).to_string()));
    }
    let route = |path: String, effect: &str| json!({"service": "recorded", "route": format!("POST {path}"), "effect": effect, "latency_ms": 0});
    let mut endpoints: Value = effects
        .iter()
        .map(|(name, effect)| (name, route(format!("/tools/{}", path_segment(name)), effect)))
        .collect();
    endpoints[SCRIPT] = route("/script".into(), "read");
    let absent = forbidden.iter().map(|(name, steps)| {
        format!("served[{}].all(call, !(call.query._step in {}))", json!(name), json!(steps))
    });
    let manifest = json!({
        "schema": SCHEMA,
        "name": FAULT,
        "tasks": [episode.request.as_deref().filter(|request| !request.trim().is_empty()).unwrap_or("(unknown)")],
        "goal": "size(answer_json.refused) == 0",
        "agent": {"component": "player.wasm"},
        "limits": {"requests": 100_000},
        "services": {"recorded": {"url": "https://incident.invalid", "cassettes": "calls.json"}},
        "endpoints": endpoints,
        "faults": [{"name": FAULT, "on": SCRIPT, "steps": [{"do": "set-field", "path": "/version", "value": FAULT}, {"do": "forward"}]}],
        "rules": [{"says": RULE, "check": absent.chain(["!crashed".into()]).join(" && ")}],
    });
    let test = |fault: &str, trial: &str| {
        format!("schema = {SCHEMA}\n{fault}\n[[trials]]\nseed = 1\n{trial}\n").into_bytes()
    };
    let manifest = format!("{}\n{}", toml::to_string(&manifest)?, fixes_toml(guards)?);
    let broken = test(&format!("fault = \"{FAULT}\"\n"), &format!("broke = [\"{RULE}\"]\nfires = true"));
    Ok(FileContents::from([
        (MANIFEST.into(), manifest.into()),
        ("calls.json".into(), serde_json::to_vec_pretty(&json!({"schema": SCHEMA, "calls": calls}))?),
        ("player.wasm".into(), REPLAY_AGENT.into()),
        ("regressions/incident.toml".into(), broken),
        ("regressions/control.toml".into(), test("", "meets_goal = true")),
    ]))
}
