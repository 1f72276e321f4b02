//! A write is a repeat only if it means the same as one whose success the agent never received.
//! Every other write goes out as the agent sent it.

mod across_runs;
mod keys;
mod mentions;
mod stream;
mod subject;
mod writes;

use std::cell::Cell;
use std::num::NonZeroU64;
use std::rc::Rc;

use bulwark_protocols::is_idempotency_header;
use bulwark_protocols::json::{Json, segments};
use bulwark_sdk::http::{Effect, Head, Request};
use bulwark_sdk::layer::{
    About, Answer, Exchange, Failure, Layer, Needs, Response, Setup, acted, next, sleep_ms, timeout_ms,
    unix_ms, unless,
};
use bulwark_sdk::{ConfigError, pointer};
use schemars::JsonSchema;
use serde::Deserialize;

use self::across_runs::{AcrossRuns, Claim, Entry, Settings, WHOLE_TASK};
use self::keys::Keys;
use self::mentions::Mentions;
use self::subject::Subject;
use self::writes::{State, Write, Writes};
use crate::body::{self, Read, Reader};
use crate::check_pointers;
use crate::fate::{self, Fate};
use crate::intent::{self, Fields, LOGIN_HEADERS, Meaning};
use crate::recovery::{Attempts, Then, backoff_ms, default_base_ms, refusal, should_retry};
use crate::waits::{asked_wait_ms, default_max_wait_ms};

/// The longest pause between questions about a key that is in progress.
const MAX_POLL_MS: u64 = 1_000;
/// How long a write is remembered. Senders deliver an event again for up to three days, but a task may be meant again.
const EVENT_KEEP_S: u64 = 4 * 24 * 60 * 60;
const TASK_KEEP_S: u64 = 30 * 60;
const MAX_KEEP_S: u64 = 365 * 24 * 60 * 60;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The header that carries the key. A key that the agent sent in it is kept.
    #[serde(default = "default_header")]
    header: String,
    /// JSON Pointers to the only fields that make two writes the same. By default, the whole body.
    #[serde(default)]
    intent: Vec<String>,
    /// JSON Pointers, with `*`, to fields that make no difference, such as text that a model rewords.
    #[serde(default)]
    ignore: Vec<String>,
    /// Knows a write again in later runs: on the same `task`, or on the event whose id is at this JSON Pointer.
    by: Option<String>,
    /// For how many seconds `by` remembers a write. The default is 4 days for an event, and 30 minutes for a task.
    keep_s: Option<NonZeroU64>,
    /// Whether a write that may have landed is sent again. Turn it off for a service that ignores keys.
    #[serde(default = "default_resend")]
    resend: bool,
    /// Whether a write is a repeat even after the agent has received its success.
    #[serde(default)]
    once: bool,
    /// Whether the service always answers in JSON, so that a 2xx in HTML is a gateway's and leaves the write in doubt.
    #[serde(default)]
    expect_json: bool,
    /// How many times the write is tried for one request of the agent.
    #[serde(default)]
    attempts: Attempts,
    /// The limit on one attempt. By default there is none.
    timeout_ms: Option<NonZeroU64>,
    #[serde(default)]
    then: Then,
}

fn default_header() -> String {
    "idempotency-key".into()
}

fn default_resend() -> bool {
    true
}

pub struct Idempotency {
    config: Config,
    fields: Fields,
    reader: Reader,
    /// The endpoints that it protects. The host shows it their services' other writes too.
    bound: Vec<String>,
    writes: Rc<Writes>,
    keys: Keys,
    across_runs: Option<Rc<AcrossRuns>>,
}

/// How the attempts for one request ended.
struct Sent {
    reply: Result<Read, Failure>,
    /// That of the last attempt.
    fate: Fate,
    /// Some attempt may have landed, and no later one has settled that.
    is_in_doubt: bool,
}

fn is_json_rpc(request: &Request) -> bool {
    Json::parse(&request.body).is_some_and(Json::is_json_rpc)
}

/// Whether the reply is an exception of a wrapped function. The agent's code expects that, and no SDK retries it.
fn is_raised(head: &Head, body: &[u8]) -> bool {
    head.status == 500 && Json::parse(body).and_then(|json| json.pointer("/raised/type")).is_some()
}

/// The response's head and as much of its body as was read.
fn parts(read: &Read) -> (&Head, &[u8]) {
    match read {
        Read::Whole(head, body) => (head, body),
        Read::Unread(response) => (&response.head, &[]),
    }
}

impl Idempotency {
    /// A new write with its key. One that is derived comes out the same when a job with this run's id starts again,
    /// even under a new login.
    fn keyed(&self, request: &Request, meaning: &Meaning) -> Request {
        let (mut keyed, header) = (request.clone(), &self.config.header);
        match request.header(header) {
            Some(own) => self.keys.in_place_of(own).into_iter().for_each(|key| keyed.set_header(header, key)),
            None => keyed.set_header(header, self.keys.derive(meaning.without_login)),
        }
        keyed
    }

    /// What goes out for a request that repeats `write`.
    fn repeat(&self, request: &Request, write: &Write) -> Request {
        let is_in_doubt = matches!(write.state(), State::InDoubt);
        // A service refuses a key that comes back with other parameters.
        if is_in_doubt && request.body != write.request.body && !is_json_rpc(request) {
            let mut first = write.request.clone();
            // A signature covers the body, so the first body keeps its own.
            for name in LOGIN_HEADERS {
                if let Some(login) = request.header(name).filter(|login| !intent::is_signed(login)) {
                    first.set_header(name, login);
                }
            }
            return first;
        }
        let mut request = request.clone();
        for (name, key) in &write.request.headers {
            let is_key = is_idempotency_header(name) || name.eq_ignore_ascii_case(&self.config.header);
            if is_key && request.header(name).is_none_or(|own| is_in_doubt && own != key) {
                request.set_header(name, key);
            }
        }
        request
    }

    async fn attempt(&self, request: &Request) -> Result<Read, Failure> {
        let exchange = async {
            let response = next(request).await?;
            match response.head.is_event_stream() && !body::is_encoded(&response.head) && is_json_rpc(request)
            {
                true => stream::read(self.reader, response).await,
                false => self.reader.read(response).await,
            }
        };
        match self.config.timeout_ms {
            Some(limit_ms) => {
                timeout_ms(limit_ms.get(), exchange).await.unwrap_or(Err(Failure::Disconnected))
            }
            None => exchange.await,
        }
    }

    /// Tries the write until its fate is settled, or nothing more may be done.
    async fn send(
        &self,
        exchange: &Exchange,
        write: &Write,
        request: &Request,
        mut is_in_doubt: bool,
    ) -> Sent {
        let (mut attempts, mut polls, mut polled_ms) = (0, 0, 0);
        loop {
            let reply = self.attempt(request).await;
            let heard = reply.as_ref().ok().map(parts);
            let fate = heard.map_or(Fate::Unknown, |(head, body)| fate::of(head, body, is_in_doubt));
            let is_page = heard.is_some_and(|(head, body)| head.is_success() && fate::is_html(body));
            let fate = if is_page && self.config.expect_json { Fate::Unknown } else { fate };
            let (why, usual_ms) = match fate {
                Fate::Done | Fate::Refused => {
                    // A lapsed login says nothing of the attempt before it.
                    is_in_doubt &= heard.is_some_and(|(head, _)| matches!(head.status, 401 | 403));
                    return Sent { reply, fate, is_in_doubt };
                }
                Fate::InProgress => {
                    polls += 1;
                    (
                        "the key is still in progress; asking again",
                        backoff_ms(default_base_ms(), polls).min(MAX_POLL_MS),
                    )
                }
                Fate::Later | Fate::Unknown => {
                    attempts += 1;
                    ("sending the write again, with the same key", backoff_ms(default_base_ms(), attempts))
                }
            };
            is_in_doubt |= fate != Fate::Later;
            let wait_ms =
                heard.and_then(|(head, body)| asked_wait_ms(head, body, unix_ms())).unwrap_or(usual_ms);
            polled_ms += if fate == Fate::InProgress { wait_ms.max(usual_ms) } else { 0 };
            if fate == Fate::Unknown && !self.config.resend {
                let has_raised = heard.is_some_and(|(head, body)| is_raised(head, body));
                let unknown = self.left_in_doubt(exchange).await;
                return if has_raised { Sent { reply, ..unknown } } else { unknown };
            }
            if attempts == self.config.attempts.0
                || wait_ms.max(polled_ms) > default_max_wait_ms()
                || heard.is_some_and(|(head, _)| should_retry(head) == Some(false))
            {
                self.config
                    .then
                    .give_up(exchange, &format!("the write failed on attempt {}", attempts + polls));
                return Sent { reply, fate, is_in_doubt };
            }
            exchange.acted(why);
            sleep_ms(wait_ms).await;
            // The agent has moved on, and this write would now undo a later one.
            if write.is_superseded.get() {
                return Sent { reply, fate, is_in_doubt };
            }
        }
    }

    fn outcome_unknown(&self, exchange: &Exchange) -> Response {
        let why = "the write may have landed, so it is not sent again";
        self.config.then.give_up(exchange, why);
        refusal(502, "outcome_unknown", why)
    }

    async fn left_in_doubt(&self, exchange: &Exchange) -> Sent {
        let reply = self.outcome_unknown(exchange).read().await.map(|(head, body)| Read::Whole(head, body));
        Sent { reply, fate: Fate::Unknown, is_in_doubt: true }
    }

    /// Sends the write unless another run has, and leaves a record of what became of it.
    async fn send_once(&self, exchange: &Exchange, write: &Write, entry: &Entry, request: &Request) -> Sent {
        let (request, is_in_doubt) = match entry.claim(request).await {
            Claim::Send(request) => (request, false),
            Claim::Resend(request) => {
                exchange.acted("a write that may have landed before gets the key that it had then");
                (request, true)
            }
            Claim::Unknown => return self.left_in_doubt(exchange).await,
            Claim::Landed(head, body) => {
                exchange.acted("a write that another run has made gets that run's reply");
                let reply = Ok(Read::Whole(head, intent::readdress(&body, request)));
                return Sent { reply, fate: Fate::Done, is_in_doubt: false };
            }
        };
        let sent = unless(entry.keep_claim(), self.send(exchange, write, &request, is_in_doubt)).await;
        let sent = sent.expect("a claim is kept until it is dropped");
        match (&sent.reply, sent.fate) {
            (Ok(Read::Whole(head, body)), Fate::Done) => entry.note_landed(head, body),
            (_, fate) if sent.is_in_doubt || fate == Fate::Done => entry.note_in_doubt(),
            (_, fate) => entry.note_unsent(fate == Fate::Refused),
        }
        sent
    }

    /// Sends the write and records what became of it. This outlives a caller that gives up, whose retry will want the reply.
    async fn carry_out(&self, exchange: &Exchange, write: Rc<Write>, request: &Request) -> Answer {
        let (was_in_doubt, has_hung_up) = (matches!(write.state(), State::InDoubt), Cell::new(false));
        write.set(State::Sending);
        let watch = async {
            exchange.abandoned().await;
            has_hung_up.set(true);
            write.leave();
            std::future::pending().await
        };
        let sent = match &write.entry {
            Some(entry) => unless(watch, self.send_once(exchange, &write, entry, request)).await,
            None => unless(watch, self.send(exchange, &write, request, was_in_doubt)).await,
        };
        let Sent { reply, fate, is_in_doubt } = sent.expect("the watch never ends");
        let reply = match reply {
            Ok(Read::Unread(response))
                if fate == Fate::Done
                    && !has_hung_up.get()
                    && is_json_rpc(request)
                    && response.head.is_event_stream() =>
            {
                return Ok(self.follow(write, response));
            }
            reply => reply,
        };
        let has_lapsed = reply.as_ref().is_ok_and(|read| parts(read).0.status == 401);
        let lapsed = has_lapsed.then(|| intent::of(request, &self.fields).without_login);
        write.lapsed.set(lapsed.filter(|_| is_in_doubt));
        if let (Some(meaning), Some(key), false) = (lapsed, request.header(&self.config.header), is_in_doubt)
        {
            self.keys.take_back(meaning, key);
        }
        write.set(match (&reply, fate) {
            (Ok(Read::Whole(head, body)), Fate::Done) => {
                write.subject.borrow_mut().learn(body);
                State::Landed(Rc::new((head.clone(), body.clone())))
            }
            _ if is_in_doubt || fate == Fate::Done => State::InDoubt,
            _ => State::Unsent,
        });
        if let (Some(entry), State::Unsent) = (&write.entry, write.state()) {
            entry.release();
        }
        if !has_hung_up.get() {
            write.leave();
            let is_over =
                if fate == Fate::Done { !self.config.once } else { fate == Fate::Refused && !is_in_doubt };
            if is_over && !write.is_awaited() {
                self.writes.forget(&write);
            }
        }
        reply.map(Read::into_response)
    }

    /// Passes on a stream whose result is still to come. The write is in doubt until the agent has that.
    fn follow(&self, write: Rc<Write>, response: Response) -> Response {
        let (writes, once) = (self.writes.clone(), self.config.once);
        write.set(State::Streaming);
        stream::follow(response, move |is_received| {
            write.set(State::InDoubt);
            write.leave();
            if is_received && !once {
                writes.forget(&write);
            }
        })
    }

    /// Answers a request that repeats `write`.
    async fn answer_repeat(&self, exchange: &Exchange, write: Rc<Write>) -> Answer {
        let [first, own] =
            [&write.request, &exchange.request].map(|request| request.header(&self.config.header));
        if let (Some(first), Some(own), false) = (first, own, matches!(write.state(), State::Unsent)) {
            self.keys.note_replaced(own, first);
        }
        let answer = loop {
            match write.state() {
                State::Sending | State::Streaming => {
                    exchange.acted("a repeat of a write in flight waits for its reply");
                    if unless(exchange.abandoned(), write.changed()).await.is_none() {
                        break Err(Failure::Disconnected);
                    }
                }
                State::Landed(reply) => {
                    exchange.acted("a repeated write gets the first one's reply");
                    if !self.config.once {
                        self.writes.forget(&write);
                    }
                    break Ok(Response::new(reply.0.clone(), intent::readdress(&reply.1, &exchange.request)));
                }
                State::InDoubt if !self.config.resend => break Ok(self.outcome_unknown(exchange)),
                State::InDoubt | State::Unsent => {
                    let request = self.repeat(&exchange.request, &write);
                    if matches!(write.state(), State::InDoubt) {
                        exchange.acted("a repeat of a write that may have landed gets the first one's key");
                    }
                    return self.carry_out(exchange, write, &request).await;
                }
            }
        };
        write.leave();
        answer
    }
}

fn across_runs(config: &Config, setup: &Setup) -> Result<Option<AcrossRuns>, ConfigError> {
    let by = match config.by.as_deref() {
        None if config.keep_s.is_some() => return Err(ConfigError::at("/keep_s", "`keep_s` goes with `by`")),
        None => return Ok(None),
        Some(by) if by == WHOLE_TASK => by,
        Some(by) if by.starts_with('/') && !by.contains('*') => pointer::check(by, "/by").map(|()| by)?,
        Some(_) => {
            return Err(ConfigError::at("/by", "`by` is \"task\", or a JSON Pointer such as \"/event_id\""));
        }
    };
    let keep_s =
        config.keep_s.map_or(if by == WHOLE_TASK { TASK_KEEP_S } else { EVENT_KEEP_S }, NonZeroU64::get);
    if keep_s > MAX_KEEP_S {
        return Err(ConfigError::at("/keep_s", format!("`keep_s` is at most {MAX_KEEP_S} (a year)")));
    }
    let (header, bound) = (config.header.clone(), setup.bound.join(" "));
    Ok(Some(AcrossRuns::new(Settings {
        by: by.into(),
        keep_ms: keep_s * 1_000,
        header,
        resend: config.resend,
        bound,
    })))
}

impl Layer for Idempotency {
    const ABOUT: About = About::fix("idempotency", "Keeps a write whose reply was lost from being carried out twice.").advice(
        "If the service honours idempotency keys, derive one from the run and from what the write means to do (the \
         order and the amount, say), never from the attempt. Send it with every retry and every re-planned call, and \
         name its header in the endpoint's `idempotency_header`, so that trials honour it too. If the service has no \
         keys, never repeat a write that timed out: wait for its reply, or look it up first.",
    ).needs(Needs::TASK);
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self, ConfigError> {
        check_pointers(&config.intent, "/intent")?;
        check_pointers(&config.ignore, "/ignore")?;
        let [only, ignored] = [&config.intent, &config.ignore]
            .map(|pointers| pointers.iter().map(|path| segments(path)).collect());
        let (fields, bound) = (Fields { only, ignored }, setup.bound.clone());
        let across_runs = across_runs(&config, setup)?.map(Rc::new);
        Ok(Self {
            across_runs,
            config,
            fields,
            reader: Reader::of(setup),
            bound,
            writes: Rc::default(),
            keys: Keys::default(),
        })
    }

    fn check(&self, _: &Setup) -> Result<Needs, ConfigError> {
        Ok(if self.across_runs.is_some() { Needs::TASK } else { Needs::empty() })
    }

    async fn on_task(&self, task: String) -> String {
        if self.across_runs.as_ref().is_some_and(|runs| !runs.note_task(&task)) {
            acted(None, "the task lacks the event's id, so no later run will know this one's writes");
        }
        task
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        let Exchange { request, route, .. } = exchange;
        if route.effect != Effect::Write {
            return next(request).await;
        }
        if !self.bound.contains(&route.endpoint) {
            if !self.writes.is_empty() {
                self.writes.supersede(&Subject::of(request, route), None);
            }
            return next(request).await;
        }
        let meaning = intent::of(request, &self.fields);
        self.writes.renew_login(&meaning);
        let mentions = Mentions::of(request, &self.fields.ignored);
        if let Some(write) = self.writes.join(meaning.intent, &mentions, self.config.once).await {
            return self.answer_repeat(exchange, write).await;
        }
        let (keyed, entry) = (
            self.keyed(request, &meaning),
            self.across_runs.as_ref().and_then(|runs| runs.next_entry(&meaning)),
        );
        let write = self.writes.begin(meaning.intent, mentions, Subject::of(request, route), keyed, entry);
        self.carry_out(exchange, write.clone(), &write.request).await
    }
}
