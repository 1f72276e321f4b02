//! Turns real calls into services, endpoints and cassettes.

use std::collections::BTreeMap;

use bulwark_common::InputError;
use bulwark_common::http::{Effect, Headers, Request};
use bulwark_common::limits::{MAX_CASSETTE_CALLS, MAX_ITEMS, MAX_LATENCY_MS};
use bulwark_common::text::{count, slug};
use bulwark_core::cassette_file::{CapturedCall, CassetteCall, CassetteFile, RecordedRun};
use bulwark_core::target::Tools;
use bulwark_protocols::model::Completion;
use bulwark_redact::{Leftover, LeftoverFinder, SECRET_STAND_IN, Scrubber, is_secret_name};
use serde_json::json;

use crate::attacks::{Findings, choose_attacks, session_ids};
use crate::context::{DraftTarget, ImportContext, new_scrubber};
use crate::manifest::{DraftEndpoint, DraftManifest, SDK_RETRIES_MS};
use crate::rules::{self, RunCalls};
use crate::{effects, environment, goals, idempotency, routes, services};

const ABOUT: &str = "Real calls, with stand-ins for keys and personal data.";
/// The least time that a trial in real time gets.
const MIN_REAL_TIME_MS: u64 = 10_000;
/// The time of a trial as a multiple of the slowest recording. It leaves time for the agent and the model to retry.
const RETRY_FACTOR: u64 = 4;

/// A call, with the indexes of its run, service and endpoint.
struct AssignedCall<'a> {
    run: usize,
    service: usize,
    endpoint: usize,
    real: &'a CapturedCall,
    scrubbed: CapturedCall,
}

pub fn from_recordings(mut context: ImportContext, runs: &[RecordedRun]) -> Result<DraftTarget, InputError> {
    let slowest_ms = runs.iter().map(|run| run.elapsed_ms).max().unwrap_or_default();
    let run_ms =
        (RETRY_FACTOR * slowest_ms).next_multiple_of(1_000).clamp(MIN_REAL_TIME_MS, MAX_LATENCY_MS / 2);
    if context.manifest.get(&["limits", "deadline_ms"]).is_null() {
        context.manifest.set(&["limits", "deadline_ms"], json!(run_ms + SDK_RETRIES_MS));
        context.manifest.set_if_absent(&["limits", "real_time_ms"], json!(run_ms));
    }
    let tasks: Vec<_> = runs.iter().map(|run| run.turns.clone()).collect();
    let answers: Vec<_> = runs.iter().map(|run| run.ending.answer.as_str()).collect();
    draft_target(context, &tasks, &answers, &Vec::from_iter(runs.iter().map(|run| &run.exchanges[..])))
}

fn scrub_call(scrubber: &Scrubber, real: &CapturedCall) -> CapturedCall {
    let mut response = real.response.clone();
    response.head = scrubber.head(&real.response.head);
    response.body = scrubber.body(&real.response.head.headers, &real.response.body).into();
    CapturedCall { request: scrubber.request(&real.request), response, ..real.clone() }
}

/// Drafts a target from the calls of each run. `tasks` and `answers` have one item for each run, or none.
pub fn draft_target(
    mut context: ImportContext,
    tasks: &[Vec<String>],
    answers: &[&str],
    runs: &[&[CapturedCall]],
) -> Result<DraftTarget, InputError> {
    let all = Vec::from_iter(runs.iter().copied().flatten());
    if all.len() > MAX_CASSETTE_CALLS {
        let message = format!("there are {} calls, and the limit is {MAX_CASSETTE_CALLS}", all.len());
        return Err(InputError::new(message)
            .hint("record fewer tasks at a time; `bulwark init` takes a part of a file with `--only`"));
    }
    let mut scrubber = new_scrubber(context.keep, &context.source, context.scrub);
    let listed = [context.manifest.tasks(), tasks.into()].concat();
    listed.iter().flatten().for_each(|turn| scrubber.learn_text(turn));
    learn_command(&context.manifest, &mut scrubber);
    session_ids(&all).iter().for_each(|id| scrubber.learn_secret(id));
    for CapturedCall { request, response, .. } in &all {
        scrubber.learn_request(request);
        scrubber.learn_response(&response.head.headers, &response.body);
    }
    let clean = |tasks: &[Vec<String>]| -> Vec<Vec<String>> {
        tasks.iter().map(|turns| turns.iter().map(|turn| scrubber.text(turn)).collect()).collect()
    };
    context.manifest.set_tasks(&clean(&listed));
    scrub_command(&mut context, &scrubber);
    let mut notes = Vec::new();
    let mut assigned = assign_calls(&mut context, &scrubber, runs, &mut notes)?;
    drop_retried_errors(&mut assigned, &context.manifest, &mut notes);
    let cassettes = configure_services(&mut context, &assigned, tasks.is_empty(), &mut notes);
    let ImportContext { manifest, environment, source, .. } = &mut context;
    let unused_variables = environment::add_needed_variables(manifest, environment, source, &scrubber, &all);
    let leftovers = find_leftovers(&scrubber, manifest, &assigned);
    for (index, endpoint) in manifest.endpoints.iter_mut().enumerate() {
        let own = assigned.iter().filter(|call| call.endpoint == index);
        let mut latencies: Vec<_> =
            own.map(|call| call.real.response.latency_ms + call.real.response.body_ms).collect();
        latencies.sort_unstable();
        endpoint.latency_ms = latencies.get(latencies.len() / 2).copied();
    }
    let of_run =
        |run| assigned.iter().filter(|call| call.run == run).map(|call| (call.endpoint, call.real)).collect();
    let runs: Vec<RunCalls> = (0..runs.len()).map(of_run).collect();
    let mut in_trials = runs.clone();
    for (run, whole) in in_trials.iter_mut().zip(&runs) {
        run.retain(|(_, call)| !whole.iter().any(|(_, tool)| is_made_by_tool(call, tool)));
    }
    // The endpoints are to stand above the faults in the file.
    manifest.reserve_table("endpoints");
    // An imported file may hold calls that the agent never makes, where a chosen fault could never fire.
    let given = format!("{}\n{source}", listed.concat().join("\n"));
    let found =
        if tasks.is_empty() { Findings::default() } else { choose_attacks(manifest, &in_trials, &given) };
    manifest.write_endpoints();
    notes.extend(manifest.guessed_effects_note());
    notes.extend(rules::repeated_write_warnings(manifest, &runs));
    rules::add_starter_rules(manifest, &runs);
    if !tasks.is_empty() {
        in_trials.iter_mut().for_each(|run| run.retain(|(endpoint, _)| !found.logins.contains(endpoint)));
        goals::add_goals(manifest, &clean(tasks), &in_trials, |task| clean(&[task]).remove(0));
    }
    found.add_checks(manifest, &clean(tasks));
    notes.extend(found.notes);
    let answers = answers.iter().map(|answer| scrubber.text(answer)).collect();
    let (manifest, tasks) = (manifest.text(), clean(tasks));
    let (attacks, calls) = (found.chosen, assigned.len());
    Ok(DraftTarget {
        manifest,
        answers,
        cassettes,
        tasks,
        notes,
        attacks,
        calls,
        leftovers,
        unused_variables,
    })
}

/// Finds what still looks like a secret or a person in the text that is about to be written.
fn find_leftovers(scrubber: &Scrubber, manifest: &DraftManifest, assigned: &[AssignedCall]) -> Vec<Leftover> {
    let (mut leftovers, plain) = (LeftoverFinder::new(scrubber), Headers::default());
    leftovers.search("a task", &plain, manifest.tasks().concat().join("\n").as_bytes());
    for AssignedCall { endpoint, scrubbed: CapturedCall { request, response, .. }, .. } in assigned {
        let name = &manifest.endpoints[*endpoint].name;
        let [asked, answered] = ["request", "reply"].map(|side| format!("the {side} of `{name}`"));
        leftovers.search(&asked, &plain, request.path.as_bytes());
        leftovers.search(&asked, &request.headers, &request.body);
        leftovers.search(&answered, &response.head.headers, &response.body);
    }
    leftovers.finish()
}

/// Drops transient errors that were retried unseen by the model. Faults would hit those, not the real call.
fn drop_retried_errors(assigned: &mut Vec<AssignedCall>, manifest: &DraftManifest, notes: &mut Vec<String>) {
    let is_retried_error = |at: usize, call: &AssignedCall| {
        let is_retry = |later: &&AssignedCall| {
            later.endpoint == call.endpoint
                && later.real.request.content_digest() == call.real.request.content_digest()
        };
        let is_unseen = |later: &&AssignedCall| {
            later.run == call.run
                && (is_retry(later) || manifest.endpoints[later.endpoint].effect != Effect::Model)
        };
        let mut retries = assigned[at..].iter().take_while(is_unseen).filter(is_retry);
        matches!(call.real.response.head.status, 408 | 429 | 500..)
            && retries.any(|retry| retry.real.response.head.is_success())
    };
    let retried: Vec<_> = assigned.iter().enumerate().map(|(at, call)| is_retried_error(at, call)).collect();
    let mut is_retried = retried.iter();
    assigned.retain(|_| is_retried.next() == Some(&false));
    if retried.len() > assigned.len() {
        let errors = count((retried.len() - assigned.len()) as u64, "transient error");
        notes.push(format!("left out {errors} that a retry got past; trials inject such errors as faults"));
    }
}

/// Whether the wrapped function `tool` made `call`. It does not run in a trial, so neither does the call.
fn is_made_by_tool(call: &CapturedCall, tool: &CapturedCall) -> bool {
    tool.origin.ends_with(Tools::FUNCTIONS_HOST)
        && !call.origin.ends_with(".invalid")
        && (tool.at_ms.saturating_sub(1)..tool.at_ms + tool.response.latency_ms).contains(&call.at_ms)
}

/// Whether `word` is the value of a flag that names a secret, as in `--api-key VALUE`.
fn is_secret_flag_value(previous: &str, word: &str) -> bool {
    let is_flag = previous.starts_with("--") && !previous.contains('=');
    is_flag && is_secret_name(previous) && !word.starts_with(['-', '/', '.'])
}

fn learn_command(manifest: &DraftManifest, scrubber: &mut Scrubber) {
    let words = manifest.command();
    for (previous, word) in words.iter().zip(words.iter().skip(1)) {
        if is_secret_flag_value(previous, word) {
            scrubber.learn_secret(word);
        } else {
            scrubber.learn_text(word);
        }
    }
}

fn scrub_command(ImportContext { manifest, keep, .. }: &mut ImportContext, scrubber: &Scrubber) {
    let words = manifest.command();
    let scrub = |(previous, word): (&str, &String)| match scrubber.text(word) {
        _ if word.starts_with(['/', '.']) || keep.contains(word) => word.clone(),
        // The scrubber does not learn a secret that is too short to be looked for in other text.
        same if same == *word
            && is_secret_flag_value(previous, word)
            && !word.starts_with(SECRET_STAND_IN) =>
        {
            SECRET_STAND_IN.into()
        }
        scrubbed => scrubbed,
    };
    let previous = [""].into_iter().chain(words.iter().map(String::as_str));
    let scrubbed: Vec<_> = previous.zip(&words).map(scrub).collect();
    if scrubbed != words {
        manifest.set(&["agent", "command"], json!(scrubbed));
    }
}

/// Assigns each call to a service and an endpoint, adding those as needed. Telemetry goes into `ignore`.
fn assign_calls<'a>(
    context: &mut ImportContext,
    scrubber: &Scrubber,
    runs: &[&'a [CapturedCall]],
    notes: &mut Vec<String>,
) -> Result<Vec<AssignedCall<'a>>, InputError> {
    let base_urls = environment::base_urls(&context.environment, scrubber);
    let manifest = &mut context.manifest;
    let (tasks, mut assigned) = (manifest.tasks().concat().join("\n"), Vec::new());
    let all = Vec::from_iter(runs.iter().copied().flatten());
    let made_calls = all
        .iter()
        .filter_map(|call| Completion::read(&call.response.body))
        .flat_map(|(completion, _)| completion.calls);
    let arguments: String =
        made_calls.filter_map(|call| Some(call.parsed_arguments()?.to_string())).collect();
    for (run, real) in (0..runs.len()).flat_map(|run| runs[run].iter().map(move |real| (run, real))) {
        let scrubbed = scrub_call(scrubber, real);
        let Ok(origin) = url::Url::parse(&real.origin) else { continue };
        let (request, path) = (&scrubbed.request, scrubbed.request.path_and_query().0);
        let index = services::find_or_add(manifest, &base_urls, &origin, path);
        let (service, name) = (&manifest.services[index], manifest.services[index].name.clone());
        let with_headers = Request { headers: real.request.headers.clone(), ..request.clone() };
        let infer = |declared| {
            routes::infer_endpoint(&with_headers, &real.response, service, declared, (&tasks, &arguments))
        };
        let known = manifest.endpoints.iter().position(|known| known.matches_request(service, request));
        let endpoint = if let Some(at) = known {
            // One name or route can serve a query and then a mutation.
            let (known, is_get) = (&mut manifest.endpoints[at], request.method == "GET");
            let was_read = known.is_new && known.effect == Effect::Read;
            if was_read
                && infer(None).is_ok_and(|now| now.effect == Effect::Write && (is_get || !now.is_guessed))
            {
                known.effect = Effect::Write;
            }
            at
        } else {
            let declared = real.effect.or_else(|| effects::declared_by_mcp_server(real, &all));
            let mut new = match infer(declared) {
                Ok(new) => new,
                Err(error) => {
                    notes.push(format!("{} {path} is left out: {error}", request.method));
                    continue;
                }
            };
            if routes::is_telemetry(request) {
                manifest.extend(&["services", &name, "ignore"], [json!(format!("POST {}", new.route.path))]);
                continue;
            }
            let usual = || idempotency::known_header(&request.method, &format!("{}{path}", real.origin));
            new.idempotency_header = new.idempotency_header.or_else(usual);
            manifest.add_endpoint(&name, new)
        };
        if manifest.endpoints.len().max(manifest.services.len()) > MAX_ITEMS {
            let error =
                InputError::new(format!("the calls need more than {MAX_ITEMS} endpoints or services"));
            return Err(error.hint("`bulwark init` takes a part of them with `--only`"));
        }
        assigned.push(AssignedCall { run, service: index, endpoint, real, scrubbed });
    }
    Ok(assigned)
}

/// Gives each service its cassette, its masks and its live model. Returns the cassettes.
fn configure_services(
    context: &mut ImportContext,
    assigned: &[AssignedCall],
    is_imported: bool,
    notes: &mut Vec<String>,
) -> BTreeMap<String, String> {
    let (manifest, mut cassettes) = (&mut context.manifest, BTreeMap::new());
    let given = manifest.tasks().concat().join("\n") + "\n" + &context.source;
    let masks = services::infer_masks(assigned.iter().map(|call| call.real), &given);
    for index in 0..manifest.services.len() {
        let name = manifest.services[index].name.clone();
        let key = |key| ["services", &name, key];
        let is_answered = !manifest.get(&key("backend")).is_null()
            || (!manifest.get(&["backend"]).is_null()
                && manifest.get(&key("cassettes")).is_null()
                && manifest.endpoints.iter().any(|endpoint| endpoint.service == name && !endpoint.is_new));
        let own = assigned.iter().filter(|call| call.service == index);
        let calls: Vec<_> = own.filter(|call| manifest.endpoints[call.endpoint].reply.is_null()).collect();
        if is_answered || calls.is_empty() {
            continue;
        }
        let usual = format!("cassettes/{}", slug(&name));
        manifest.set_if_absent(&key("cassettes"), json!(usual));
        let mut folder =
            manifest.get(&key("cassettes")).as_str().unwrap_or_default().trim_end_matches('/').to_owned();
        if context.files.list(&folder) == [folder.as_str()] {
            let advice = format!("move it into {usual}, and set `cassettes` to that");
            notes.push(format!("`{name}` reads the one file {folder}; {advice}"));
            folder = usual;
        }
        let mut files = (1..).map(|number| format!("{folder}/{number:03}.json"));
        let file = files.find(|file| context.files.list(file).is_empty() && !cassettes.contains_key(file));
        let scrubbed = calls.iter().map(|call| &call.scrubbed);
        let recorded = scrubbed.map(|call| CassetteCall::new(&call.request, &call.response)).collect();
        cassettes.insert(file.expect("numbers do not run out"), CassetteFile::serialise(ABOUT, recorded));
        let origin = manifest.services[index].url.origin().ascii_serialization();
        manifest.set_if_absent(&key("mask"), json!(masks.get(&origin)));
        // Mask uploaded files, since HAR exporters drop their bytes or encode them in their own ways.
        if is_imported && calls.iter().any(|call| services::has_an_upload(&call.real.request)) {
            manifest.extend(&["services", &name, "mask", "patterns"], [json!(services::UPLOAD_MASK)]);
        }
        let is_new_model = |endpoint: &DraftEndpoint| endpoint.is_new && endpoint.effect == Effect::Model;
        let model_call = calls.iter().find(|call| is_new_model(&manifest.endpoints[call.endpoint]));
        let live = model_call.map(|call| services::live_table(&name, call.real, &context.environment));
        manifest.set_if_absent(&key("live"), live.unwrap_or_default());
        let failed = calls.iter().filter(|call| call.real.response.head.status >= 400).count() as u64;
        if failed > 0 {
            notes.push(format!("`{name}` answered {} with an error, and will in trials too, where a fault may strike that in place of a success", count(failed, "call")));
        }
    }
    cassettes
}
