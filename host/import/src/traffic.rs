//! Turns real calls into services, endpoints and cassettes.

use std::collections::BTreeMap;

use bulwark_common::InputError;
use bulwark_common::http::{Effect, Headers, Heard};
use bulwark_common::limits::{MAX_CASSETTE_CALLS, MAX_ITEMS, MAX_LATENCY_MS};
use bulwark_common::text::{count, slug};
use bulwark_core::tape::{Call, Exchange, Recording, Tape};
use bulwark_core::target::Tools;
use bulwark_redact::{Leftover, Leftovers, Scrubber};
use serde_json::json;

use crate::rules::{self, Run};
use crate::{Draft, Manifest, Setting, effects, environment, goals, idempotency, routes, services};

const ABOUT: &str = "Real calls, with stand-ins for keys and personal data.";
const MIN_DEADLINE_MS: u64 = 10_000;
/// The deadline as a multiple of the slowest recording. It leaves time for the agent and the model to retry.
const DEADLINE_FACTOR: u64 = 4;

/// A call, with the indexes of its run, service and endpoint.
struct Placed<'a> {
    run: usize,
    service: usize,
    endpoint: usize,
    real: &'a Exchange,
    scrubbed: Exchange,
}

pub fn from_recordings(mut setting: Setting, recordings: &[Recording]) -> Result<Draft, InputError> {
    let slowest_ms = recordings.iter().map(|recording| recording.elapsed_ms).max().unwrap_or_default();
    let deadline_ms =
        (DEADLINE_FACTOR * slowest_ms).next_multiple_of(1_000).clamp(MIN_DEADLINE_MS, MAX_LATENCY_MS);
    setting.manifest.offer(&["limits", "deadline_ms"], json!(deadline_ms));
    let tasks: Vec<_> = recordings.iter().map(|recording| recording.turns.clone()).collect();
    let answers: Vec<_> = recordings.iter().map(|recording| recording.ending.answer.as_str()).collect();
    draft(
        setting,
        &tasks,
        &answers,
        &Vec::from_iter(recordings.iter().map(|recording| &recording.exchanges[..])),
    )
}

fn scrubbed(scrubber: &Scrubber, exchange: &Exchange) -> Exchange {
    let Heard { head, body, .. } = &exchange.heard;
    let heard = Heard {
        head: scrubber.head(head),
        body: scrubber.body(&head.headers, body).into(),
        ..exchange.heard.clone()
    };
    Exchange { request: scrubber.request(&exchange.request), heard, ..exchange.clone() }
}

/// Drafts a target from the calls of each run. `tasks` and `answers` have one item for each run, or none.
pub fn draft(
    mut setting: Setting,
    tasks: &[Vec<String>],
    answers: &[&str],
    runs: &[&[Exchange]],
) -> Result<Draft, InputError> {
    let (all, mut scrubber) = (Vec::from_iter(runs.iter().copied().flatten()), setting.scrubber());
    if all.len() > MAX_CASSETTE_CALLS {
        return Err(InputError::new(format!(
            "there are {} calls, and the limit is {MAX_CASSETTE_CALLS}",
            all.len()
        )));
    }
    let listed = [setting.manifest.tasks(), tasks.into()].concat();
    listed.iter().flatten().for_each(|turn| scrubber.learn_text(turn));
    learn_command(&setting.manifest, &mut scrubber);
    for Exchange { request, heard, .. } in &all {
        scrubber.learn_request(request);
        scrubber.learn_message(&heard.head.headers, &heard.body);
    }
    let clean = |tasks: &[Vec<String>]| -> Vec<Vec<String>> {
        tasks.iter().map(|turns| turns.iter().map(|turn| scrubber.text(turn)).collect()).collect()
    };
    setting.manifest.set_tasks(&clean(&listed));
    scrub_command(&mut setting, &scrubber);
    let mut notes = Vec::new();
    let placed = place(&mut setting, &scrubber, runs, &mut notes)?;
    let placed = without_hiccups(placed, &setting.manifest, &mut notes);
    let cassettes = furnish(&mut setting, &placed, tasks.is_empty(), &mut notes);
    let spare = environment::add(&mut setting, &scrubber, &all);
    let kept = leftovers(&scrubber, &setting.manifest, &placed);
    let manifest = &mut setting.manifest;
    for (index, endpoint) in manifest.endpoints.iter_mut().enumerate() {
        let own = placed.iter().filter(|call| call.endpoint == index);
        let mut latencies: Vec<_> =
            own.map(|call| call.real.heard.latency_ms + call.real.heard.body_ms).collect();
        latencies.sort_unstable();
        endpoint.latency_ms = latencies.get(latencies.len() / 2).copied();
    }
    manifest.write_endpoints();
    let of_run =
        |run| placed.iter().filter(|call| call.run == run).map(|call| (call.endpoint, call.real)).collect();
    let mut runs: Vec<Run> = (0..runs.len()).map(of_run).collect();
    notes.extend(effects::guesses(manifest));
    notes.extend(rules::repeats(manifest, &runs));
    rules::add(manifest, &runs);
    if !tasks.is_empty() {
        for run in &mut runs {
            let whole = run.clone();
            run.retain(|(_, call)| !whole.iter().any(|(_, tool)| is_inside(call, tool)));
        }
        goals::add(manifest, &clean(tasks), &runs, |task| clean(&[task]).remove(0));
    }
    let answers = answers.iter().map(|answer| scrubber.text(answer)).collect();
    Ok(Draft { manifest: manifest.text(), answers, cassettes, tasks: clean(tasks), notes, kept, spare })
}

/// Finds what still looks like a secret or a person in the text that is about to be written.
fn leftovers(scrubber: &Scrubber, manifest: &Manifest, placed: &[Placed]) -> Vec<Leftover> {
    let (mut leftovers, plain) = (Leftovers::new(scrubber), Headers::default());
    leftovers.search("a task", &plain, manifest.tasks().concat().join("\n").as_bytes());
    for Placed { endpoint, scrubbed: Exchange { request, heard, .. }, .. } in placed {
        let [asked, answered] = ["request", "reply"]
            .map(|side| format!("the {side} of `{}`", manifest.endpoints[*endpoint].name));
        leftovers.search(&asked, &plain, request.path.as_bytes());
        leftovers.search(&asked, &request.headers, &request.body);
        leftovers.search(&answered, &heard.head.headers, &heard.body);
    }
    leftovers.finish()
}

/// Drops transient errors that were retried unseen by the model. Faults would hit those, not the real call.
fn without_hiccups<'a>(
    placed: Vec<Placed<'a>>,
    manifest: &Manifest,
    notes: &mut Vec<String>,
) -> Vec<Placed<'a>> {
    let is_hiccup = |at: usize, call: &Placed| {
        let is_retry = |later: &&Placed| {
            later.endpoint == call.endpoint && later.real.request.intent() == call.real.request.intent()
        };
        let is_unseen = |later: &&Placed| {
            later.run == call.run
                && (is_retry(later) || manifest.endpoints[later.endpoint].effect != Effect::Model)
        };
        matches!(call.real.heard.head.status, 408 | 429 | 500..)
            && placed[at..]
                .iter()
                .take_while(is_unseen)
                .filter(is_retry)
                .any(|retry| retry.real.heard.head.is_success())
    };
    let hiccups: Vec<_> = placed.iter().enumerate().map(|(at, call)| is_hiccup(at, call)).collect();
    let dropped = hiccups.iter().filter(|is| **is).count() as u64;
    notes.extend((dropped > 0).then(|| {
        format!("left out {} that a retry got past; faults stage those", count(dropped, "transient error"))
    }));
    placed.into_iter().zip(hiccups).filter(|(_, is_hiccup)| !is_hiccup).map(|(call, _)| call).collect()
}

/// Whether the wrapped function `tool` made `call`. It does not run in a trial, so neither does the call.
fn is_inside(call: &Exchange, tool: &Exchange) -> bool {
    let is_function = |exchange: &Exchange| exchange.origin.ends_with(Tools::FUNCTIONS_HOST);
    is_function(tool)
        && !call.origin.ends_with(".invalid")
        && (tool.at_ms.saturating_sub(1)..tool.at_ms + tool.heard.latency_ms).contains(&call.at_ms)
}

/// Whether `word` is the value of a flag that names a secret, as in `--api-key VALUE`.
fn is_given_as_secret(previous: &str, word: &str) -> bool {
    let is_flag = previous.starts_with("--") && !previous.contains('=');
    is_flag && bulwark_redact::names_a_secret(previous) && !word.starts_with(['-', '/', '.'])
}

fn learn_command(manifest: &Manifest, scrubber: &mut Scrubber) {
    let words = manifest.command();
    for (previous, word) in words.iter().zip(words.iter().skip(1)) {
        if is_given_as_secret(previous, word) {
            scrubber.learn_secret(word);
        } else {
            scrubber.learn_text(word);
        }
    }
}

fn scrub_command(Setting { manifest, keep, .. }: &mut Setting, scrubber: &Scrubber) {
    let words = manifest.command();
    let scrub = |(previous, word): (&str, &String)| match scrubber.text(word) {
        _ if word.starts_with(['/', '.']) || keep.contains(word) => word.clone(),
        // The scrubber does not learn a secret that is too short to be looked for in other text.
        same if same == *word
            && is_given_as_secret(previous, word)
            && !word.starts_with(bulwark_redact::SECRET) =>
        {
            bulwark_redact::SECRET.into()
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
fn place<'a>(
    setting: &mut Setting,
    scrubber: &Scrubber,
    runs: &[&'a [Exchange]],
    notes: &mut Vec<String>,
) -> Result<Vec<Placed<'a>>, InputError> {
    let (manifest, base_urls) =
        (&mut setting.manifest, environment::base_urls(&setting.environment, scrubber));
    let (tasks, mut placed) = (manifest.tasks().concat().join("\n"), Vec::new());
    let all = Vec::from_iter(runs.iter().copied().flatten());
    for (run, real) in
        runs.iter().enumerate().flat_map(|(run, calls)| calls.iter().map(move |real| (run, real)))
    {
        let (scrubbed, Ok(origin)) = (scrubbed(scrubber, real), url::Url::parse(&real.origin)) else {
            continue;
        };
        let (request, path) = (&scrubbed.request, scrubbed.request.path_and_query().0);
        let index = services::of(manifest, &base_urls, &origin, path);
        let service = &manifest.services[index];
        let (name, known) = (
            service.name.clone(),
            manifest.endpoints.iter().position(|endpoint| endpoint.takes(service, request)),
        );
        let with_headers =
            bulwark_common::http::Request { headers: real.request.headers.clone(), ..request.clone() };
        let describe = |declared| {
            routes::endpoint(
                &with_headers,
                &real.heard,
                service.relative(path),
                service.tools,
                declared,
                &tasks,
            )
        };
        let endpoint = match known
            .ok_or_else(|| describe(real.effect.or_else(|| effects::declared(real, &all))))
        {
            Ok(known) => {
                // One name or route can serve a query and then a mutation.
                let was_read =
                    manifest.endpoints[known].is_new && manifest.endpoints[known].effect == Effect::Read;
                let is_get = request.method == "GET";
                if was_read
                    && describe(None)
                        .is_ok_and(|now| now.effect == Effect::Write && (is_get || !now.is_guessed))
                {
                    manifest.endpoints[known].effect = Effect::Write;
                }
                known
            }
            Err(Ok(new)) if routes::is_telemetry(request) => {
                manifest.extend(&["services", &name, "ignore"], [json!(format!("POST {}", new.route.path))]);
                continue;
            }
            Err(Ok(mut new)) => {
                let known = || idempotency::header(&request.method, &format!("{}{path}", real.origin));
                new.idempotency_header =
                    new.idempotency_header.or_else(known).filter(|_| new.effect == Effect::Write);
                manifest.add_endpoint(&name, new)
            }
            Err(Err(flaw)) => {
                notes.push(format!("{} {path} is left out: {flaw}", request.method));
                continue;
            }
        };
        if manifest.endpoints.len().max(manifest.services.len()) > MAX_ITEMS {
            let error =
                InputError::new(format!("the calls need more than {MAX_ITEMS} endpoints or services"));
            return Err(error.hint("`bulwark init` takes a part of them with `--only`"));
        }
        placed.push(Placed { run, service: index, endpoint, real, scrubbed });
    }
    Ok(placed)
}

/// Gives each service its cassette, its masks and its live model. Returns the cassettes.
fn furnish(
    setting: &mut Setting,
    placed: &[Placed],
    is_imported: bool,
    notes: &mut Vec<String>,
) -> BTreeMap<String, String> {
    let (manifest, mut cassettes) = (&mut setting.manifest, BTreeMap::new());
    let varying = services::varying(
        placed.iter().map(|call| call.real),
        &(manifest.tasks().concat().join("\n") + "\n" + &setting.source),
    );
    for index in 0..manifest.services.len() {
        let name = manifest.services[index].name.clone();
        let key = |key| ["services", &name, key];
        let is_answered = !manifest.get(&key("backend")).is_null()
            || (!manifest.get(&["backend"]).is_null()
                && manifest.get(&key("cassettes")).is_null()
                && manifest.endpoints.iter().any(|endpoint| endpoint.service == name && !endpoint.is_new));
        let calls = placed
            .iter()
            .filter(|call| call.service == index && manifest.endpoints[call.endpoint].reply.is_null());
        let calls: Vec<_> = calls.filter(|_| !is_answered).collect();
        if calls.is_empty() {
            continue;
        }
        let usual = format!("cassettes/{}", slug(&name));
        manifest.offer(&key("cassettes"), json!(usual));
        let mut folder =
            manifest.get(&key("cassettes")).as_str().unwrap_or_default().trim_end_matches('/').to_owned();
        if setting.files.list(&folder) == [folder.as_str()] {
            notes.push(format!(
                "`{name}` reads the one file {folder}; move it into {usual}, and set `cassettes` to that"
            ));
            folder = usual;
        }
        let mut files = (1..).map(|number| format!("{folder}/{number:03}.json"));
        let file = files.find(|file| setting.files.list(file).is_empty() && !cassettes.contains_key(file));
        let tape = calls.iter().map(|call| Call::new(&call.scrubbed.request, &call.scrubbed.heard)).collect();
        cassettes.insert(file.expect("numbers do not run out"), Tape::text(ABOUT, tape));
        manifest.offer(
            &key("mask"),
            json!(varying.get(&manifest.services[index].url.origin().ascii_serialization())),
        );
        // Mask uploaded files, since HAR exporters drop their bytes or encode them in their own ways.
        if is_imported && calls.iter().any(|call| services::has_an_upload(&call.real.request)) {
            manifest.extend(&["services", &name, "mask", "patterns"], [json!(services::UPLOAD)]);
        }
        let is_new_model = |call: &&&Placed| {
            let endpoint = &manifest.endpoints[call.endpoint];
            endpoint.is_new && endpoint.effect == Effect::Model
        };
        let live = calls
            .iter()
            .find(is_new_model)
            .map(|call| services::live(&name, call.real, &setting.environment));
        manifest.offer(&key("live"), live.unwrap_or_default());
        let failed = calls.iter().filter(|call| call.real.heard.head.status >= 400).count() as u64;
        notes.extend((failed > 0).then(|| {
            format!("`{name}` answered {} with an error, and will in trials too, where a fault may strike that in place of a success", count(failed, "call"))
        }));
    }
    cassettes
}
