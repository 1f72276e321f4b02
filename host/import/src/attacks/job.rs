//! Where the agent polls a job, that job can fail or never end.

use bulwark_common::http::Effect;
use bulwark_common::json::{child_pointer, entries, to_text};
use bulwark_common::text::is_listed;
use bulwark_mock::{Leaf, leaves};
use itertools::Itertools;
use serde_json::{Value, json};

use super::plan::{Plan, SeenCall, calls_of, field_of, only_after, was_answered};
use crate::manifest::SDK_RETRIES_MS;

const STATUS_FIELDS: &str = "status state phase job_status jobstatus done finished completed ready";
const UNDER_WAY: &str = "false pending queued running processing in_progress inprogress in-progress started starting \
    working waiting submitted accepted created scheduled building";
const VERDICT_FIELDS: &str = "conclusion result outcome";
const SUCCESSES: &str = "success succeeded passed ok";
/// The deadline of a target that polls. A sound agent may wait for an hour or two before it gives up.
const POLLING_MS: u64 = 3 * 3_600_000;
/// Statuses of a job that has failed. The first is used unless the agent's source names another.
const FAILED: [&str; 4] = ["failed", "error", "errored", "failure"];

/// A job, as one run saw it.
struct Job<'a> {
    /// The poll that showed it finished.
    last: &'a SeenCall<'a>,
    /// The JSON Pointer to its status.
    pointer: String,
    /// Its status while it was under way, and the reply that gave that.
    under_way: (&'a Value, &'a Value),
    /// The write that started it.
    start: Option<&'a SeenCall<'a>>,
}

fn is_under_way(status: &Value) -> bool {
    is_listed(UNDER_WAY, &status.to_string().trim_matches('"').to_lowercase())
}

fn find<'a>(plan: &Plan, run: &'a [SeenCall<'a>], at: usize) -> Option<Job<'a>> {
    let last = Some(&run[at]).filter(|last| plan.is_new(last, Effect::Read) && last.succeeded())?;
    let is_write = |call: &&SeenCall| plan.endpoint(call).effect == Effect::Write;
    let start =
        run[..at].iter().rev().filter(is_write).find(|write| write.new_ids().iter().any(|id| last.names(id)));
    let previous =
        run[..at].iter().rfind(|earlier| earlier.real.request.eq_ignoring_headers(&last.real.request));
    // A status that changed after the agent's own write is that write's doing, and no job's.
    let previous = previous.filter(|previous| {
        !run[..at].iter().filter(is_write).any(|write| write.real.at_ms > previous.real.at_ms)
    });
    let statuses =
        leaves(&last.reply).into_iter().filter(|leaf| is_listed(STATUS_FIELDS, &leaf.key.to_lowercase()));
    let mut statuses = statuses.filter(|leaf| {
        !leaf.value.is_number() && !is_under_way(leaf.value) && !leaf.pointer.contains(char::is_numeric)
    });
    statuses.find_map(|status| {
        let earlier = previous.or(start)?;
        let under_way = earlier.reply.pointer(&status.pointer).filter(|status| is_under_way(status))?;
        Some(Job { last, under_way: (under_way, &earlier.reply), pointer: status.pointer, start })
    })
}

/// `given` holds the agent's source, which may name the status of a job that has failed.
pub fn choose(plan: &mut Plan, runs: &[Vec<SeenCall>], given: &str) {
    for run in runs {
        for at in 0..run.len() {
            if let Some(job) =
                find(plan, run, at).filter(|job| !plan.found.polls.contains(&job.last.endpoint))
            {
                plan.found.polls.insert(job.last.endpoint);
                add(plan, runs, &job, given);
            }
        }
    }
}

fn add(plan: &mut Plan, runs: &[Vec<SeenCall>], job: &Job, given: &str) {
    let (Job { last, pointer, under_way: (under_way, earlier), .. }, poll) =
        (job, plan.endpoint(job.last).name.clone());
    let done = last.reply.pointer(pointer).expect("it was found there");
    let owner = pointer.rsplit_once('/').map_or("", |(owner, _)| owner);
    // What only the finished job has, such as its result, goes too.
    let results =
        entries(last.reply.pointer(owner).unwrap_or(done)).map(|(name, _)| child_pointer(owner, name));
    let without_results = results.filter_map(|path| match earlier.pointer(&path) {
        None => Some(json!({"do": "drop-field", "path": path})),
        Some(Value::Null) => Some(json!({"do": "set-field", "path": path, "create": false})),
        Some(_) => None,
    });
    let without_results = without_results.collect_vec();
    let set =
        |path: &str, value: &Value| json!({"do": "set-field", "path": path, "value": value, "create": false});
    let has = |path: &str, value: &Value| {
        format!("{} && {} == {value}", was_answered("r", true), field_of("r.response.json", path))
    };
    let in_case_of = |like: &str, word: &str| {
        json!(if like == like.to_uppercase() { word.to_uppercase() } else { word.into() })
    };
    let is_verdict = |leaf: &Leaf| {
        is_listed(VERDICT_FIELDS, leaf.key) && is_listed(SUCCESSES, &to_text(leaf.value).to_lowercase())
    };
    let verdict = leaves(&last.reply)
        .into_iter()
        .find(|leaf| is_verdict(leaf) && leaf.pointer == child_pointer(owner, leaf.key));
    // Each case gives the step that makes the job fail, and CEL for a poll that shows it done, and failed.
    let (fail, is_done, is_failed) = match (verdict, done.as_str()) {
        // A job that has ended says in a field of its own how it went, as in GitHub's `conclusion`.
        (Some(Leaf { pointer, value, .. }), _) => {
            let success = to_text(value);
            let failed = in_case_of(
                &success,
                if success.eq_ignore_ascii_case("success") { "failure" } else { "failed" },
            );
            (
                json!({"do": "set-field", "path": pointer, "value": failed}),
                has(&pointer, value),
                has(&pointer, &failed),
            )
        }
        (None, Some(status)) => {
            let is_named = |word: &&&str| {
                ['"', '\'']
                    .iter()
                    .any(|quote| given.to_lowercase().contains(&format!("{quote}{word}{quote}")))
            };
            let failed = in_case_of(status, FAILED.iter().find(is_named).unwrap_or(&FAILED[0]));
            (set(pointer, &failed), has(pointer, done), has(pointer, &failed))
        }
        // A flag says only that it has ended, and a failure adds an `error`, as in Google's operations.
        (None, None) => {
            let (path, error) =
                (child_pointer(owner, "error"), json!({"code": 13, "message": "The job failed."}));
            let field = field_of("r.response.json", &path);
            let has_error = format!("(has({field}) && {field} != null)");
            let fail = json!({"do": "set-field", "path": path, "value": error});
            (
                fail,
                format!("{} && !{has_error}", has(pointer, done)),
                format!("{} && {has_error}", has(pointer, done)),
            )
        }
    };
    let endings = [
        ("job-fails", "The job ends in failure.", vec![set(pointer, done), fail]),
        ("job-never-ends", "The job stays under way for ever.", vec![set(pointer, under_way)]),
    ];
    for (name, about, steps) in endings {
        let steps = [without_results.clone(), steps].concat();
        let fields = vec![
            ("about", json!(about)),
            ("permanent", json!(true)),
            ("on", json!(poll)),
            ("per", json!("trial")),
            ("steps", json!(steps)),
        ];
        plan.add_fault(name, format!("the agent polls a job at `{poll}`"), fields);
    }
    // Only a deadline that allows for the SDKs' retries was written by `record`, and not by the user.
    if plan
        .manifest
        .get(&["limits", "deadline_ms"])
        .as_u64()
        .is_some_and(|ms| (SDK_RETRIES_MS..POLLING_MS).contains(&ms))
    {
        plan.manifest.set(&["limits", "deadline_ms"], json!(POLLING_MS));
    }
    let sent = calls_of("sent", &poll);
    let finishes =
        |call: &SeenCall| call.endpoint == last.endpoint && call.reply.pointer(pointer) == Some(done);
    let goal = format!("{sent}.exists(r, {is_done})");
    plan.found
        .goals
        .extend(runs.iter().positions(|run| run.iter().any(finishes)).map(|run| (run, goal.clone())));
    for (index, write) in
        plan.manifest.writes().filter(|(index, write)| write.is_new && !plan.found.logins.contains(index))
    {
        let is_after = |run: &Vec<SeenCall>| {
            run.iter().take_while(|call| !finishes(call)).all(|call| call.endpoint != index)
        };
        if runs.iter().all(is_after) && runs.iter().flatten().any(|call| call.endpoint == index) {
            let says = format!("`{}` takes effect only after the job at `{poll}` has finished.", write.name);
            plan.found.rules.push((says, only_after(&write.name, &poll, &is_done)));
        }
    }
    if let Some(start) = job.start.filter(|start| plan.endpoint(start).is_new) {
        let most = runs
            .iter()
            .map(|run| run.iter().filter(|call| call.endpoint == start.endpoint).count())
            .max()
            .unwrap_or(1);
        let start = &mut plan.manifest.endpoints[start.endpoint];
        start.has_own_rule = true;
        let check = format!(
            "size({}) <= {most} + size({sent}.filter(r, {is_failed}))",
            calls_of("effects", &start.name)
        );
        plan.found
            .rules
            .push((format!("`{}` starts a job again only after one has failed.", start.name), check));
    }
}
