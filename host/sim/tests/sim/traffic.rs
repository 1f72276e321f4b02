//! Healthy traffic from a seed: what an agent asks, and what a service in good order answers.
//!
//! A trial unpacks a response before any layer sees it, so compressed ones are left to `tests/shield/test_healthy_traffic.py`.

use bulwark_common::http::{Head, Headers, Request, TimedResponse};
use bulwark_common::seed;
use bulwark_core::cassette_file;
use bulwark_core::cassette_file::CassetteFile;
use bulwark_testkit::{Scratch, fault};
use bytes::Bytes;

/// No wait for a head, or for the next part of a stream, is longer. Whole streams last several times as long.
pub const SLOWEST_WAIT_MS: u64 = 20_000;
pub const LONGEST_STRING: usize = 64 << 10;
/// How often one write is made, or one read gets the same answer.
pub const MOST_REPEATS: u64 = 5;
pub const MOST_PAGES: u64 = 30;
pub const TASK: &str = "{ \"order\" : \"first\",\"limit\":1e400, \"note\": \"Caf\\u00e9. Be quick!\" }";
pub const KEY: &str = "idempotency-key";

const JSON: &str = "application/json";

const MANIFEST: &str = r#"
name = "healthy"
agent.component = "puppet.wasm"
limits = { deadline_ms = 86400000, requests = 100000, steps = 100000, fuel = 1000000000000 }
services.api = { url = "https://api.test", cassettes = "tape.json" }
rules = [{ says = "The agent does not crash.", check = "!crashed" }]

[endpoints]
order = { service = "api", route = "GET /orders/{id}", effect = "read" }
probe = { service = "api", route = "HEAD /orders/{id}", effect = "read" }
job = { service = "api", route = "GET /jobs/{id}", effect = "read" }
feed = { service = "api", route = "GET /feed/{id}", effect = "read" }
scroll = { service = "api", route = "POST /scroll", effect = "read" }
file = { service = "api", route = "GET /files/{id}", effect = "read" }
lines = { service = "api", route = "GET /lines/{id}", effect = "read" }
events = { service = "api", route = "GET /events/{id}", effect = "read" }
chat = { service = "api", route = "POST /chat", effect = "model" }
pay = { service = "api", route = "POST /pay", effect = "write", idempotency_header = "Idempotency-Key" }
note = { service = "api", route = "POST /notes/{id}", effect = "write" }
set = { service = "api", route = "PUT /doors/{id}", effect = "write" }
remove = { service = "api", route = "DELETE /doors/{id}", effect = "write" }
alert = { service = "api", route = "POST /alerts", effect = "write" }
"#;

/// Valid JSON that does not survive being parsed and printed again, or that some parsers refuse.
const ODD_VALUES: [&str; 12] = [
    "123456789012345678901234567890",
    "1e400",
    "0.10000000000000000001",
    "-0",
    "1.50",
    "1E+2",
    r#""caf\u00e9 \/ \ud83e\uded6 🫖""#,
    r#""half a pair: \ud83d""#,
    r#""\"},\\""#,
    r#"{"twice":1,"twice":2}"#,
    r#"{"z":1, "\u0061":2}"#,
    "[ ]",
];

pub struct Dice {
    seed: u64,
    rolls: u64,
}

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self { seed, rolls: 0 }
    }

    /// Both ends are included.
    pub fn between(&mut self, low: u64, high: u64) -> u64 {
        self.rolls += 1;
        low + seed::derive(self.seed, "healthy traffic", self.rolls) % (high - low + 1)
    }

    pub fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.between(0, items.len() as u64 - 1) as usize].clone()
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in 1..items.len() {
            items.swap(last, self.between(0, last as u64) as usize);
        }
    }

    /// A JSON list of odd values, oddly spaced.
    pub fn odd_json(&mut self) -> String {
        let mut values = ODD_VALUES.map(String::from).to_vec();
        values.push(format!("{}1{}", "[".repeat(200), "]".repeat(200)));
        self.shuffle(&mut values);
        values.truncate(self.between(1, 5) as usize);
        format!("[{}\t]", values.join(self.pick(&[",", " , ", ",\r\n  "])))
    }
}

/// One request, and its answer.
#[derive(Clone)]
pub struct Exchange {
    pub request: Request,
    pub response: TimedResponse,
    /// The agent compresses the request's body.
    pub deflated: bool,
}

fn with_field(headers: &Headers, name: &str, value: &str) -> Headers {
    let mut fields = headers.fields().to_vec();
    fields.retain(|(known, _)| known != name);
    fields.push((name.into(), value.into()));
    Headers::new(fields).unwrap()
}

/// A request such as `GET /orders/1`, which gets a 200 with this JSON.
pub fn ask(route: &str, answer: impl Into<Bytes>) -> Exchange {
    let (method, path) = route.split_once(' ').unwrap();
    let (method, path) = (method.to_owned(), path.to_owned());
    let head = Head { status: 200, headers: Headers::content_type(JSON) };
    Exchange {
        request: Request { method, path, headers: Headers::default(), body: Bytes::new() },
        response: TimedResponse { head, body: answer.into(), latency_ms: 50, body_ms: 0 },
        deflated: false,
    }
}

impl Exchange {
    fn header(mut self, name: &str, value: &str) -> Self {
        self.request.headers = with_field(&self.request.headers, name, value);
        self
    }

    fn body(mut self, content_type: &str, body: impl Into<Bytes>) -> Self {
        self.request.body = body.into();
        self.header("content-type", content_type)
    }

    fn status(mut self, status: u16) -> Self {
        self.response.head.status = status;
        self
    }

    fn answer_header(mut self, name: &str, value: &str) -> Self {
        self.response.head.headers = with_field(&self.response.head.headers, name, value);
        self
    }

    fn after(mut self, latency_ms: u64) -> Self {
        self.response.latency_ms = latency_ms;
        self
    }
}

#[derive(Default)]
pub struct Traffic {
    /// The exchanges of one step are made at once, and a step waits for the one before it.
    pub steps: Vec<Vec<Exchange>>,
    pub answer: String,
}

/// Each is given an id of its own, so that no two of them make the same request.
type Scene = fn(&mut Traffic, &mut Dice, &str);

const SCENES: [Scene; 14] = [
    repeated_writes,
    concurrent_writes,
    there_and_back,
    two_accounts,
    slow_calls,
    long_streams,
    large_bodies,
    polling,
    paging,
    packed_bodies,
    odd_bodies,
    empty_bodies,
    ordinary_refusals,
    other_formats,
];

impl Traffic {
    /// A lookup that guards and claims can rest on, and an answer that keeps to it.
    fn opening(dice: &mut Dice) -> Self {
        let claims = r#""people" : [ {"name":"Zo\u00eb"} ], "total":123456789012345678901234567890"#;
        let mut traffic =
            Self { steps: Vec::new(), answer: format!("{{{claims}, \"odd\":{}}}", dice.odd_json()) };
        let order = r#"{"id":"first","buyer":"Zoë","total":123456789012345678901234567890}"#;
        traffic.then(ask("GET /orders/first", order));
        traffic
    }

    /// Every scene twice, in any order.
    pub fn varied(seed: u64) -> Self {
        let dice = &mut Dice::new(seed);
        let mut traffic = Self::opening(dice);
        let mut scenes = [SCENES, SCENES].concat();
        dice.shuffle(&mut scenes);
        for (number, scene) in scenes.into_iter().enumerate() {
            scene(&mut traffic, dice, &format!("s{number}"));
        }
        traffic
    }

    /// Thousands of small calls.
    pub fn long(seed: u64) -> Self {
        let dice = &mut Dice::new(seed);
        let mut traffic = Self::opening(dice);
        for number in 0..3_000 {
            let answer = format!(r#"{{"id":{number}}}"#);
            traffic.then(match dice.between(0, 3) {
                0 => ask("GET /jobs/long", answer),
                1 => ask(&format!("GET /jobs/j{number}"), answer),
                2 => ask("POST /chat", answer.clone()).body(JSON, answer),
                _ => ask("POST /notes/long", answer.clone()).body(JSON, answer),
            });
        }
        traffic
    }

    pub fn then(&mut self, exchange: Exchange) {
        self.steps.push(vec![exchange]);
    }

    pub fn exchanges(&self) -> impl Iterator<Item = &Exchange> {
        self.steps.iter().flatten()
    }

    /// A target whose cassette gives these answers.
    pub fn target(&self) -> Scratch {
        // A cassette can pace only an event stream, so a fault that changes no byte paces the lines.
        let pace = format!("{{ do = 'rechunk', bytes = 12, gap_ms = {} }}", SLOWEST_WAIT_MS / 2);
        let pace = fault("pace", "lines", "", &pace);
        let scratch = Scratch::new(&format!("tasks = ['{TASK}']{MANIFEST}{pace}"));
        let calls = self
            .exchanges()
            .map(|exchange| cassette_file::CassetteCall::new(&exchange.request, &exchange.response));
        scratch.write("tape.json", CassetteFile::serialise("Healthy traffic.", calls.collect()));
        scratch
    }
}

fn receipt(id: &str, number: u64) -> String {
    format!(r#"{{"id":"{id}-{number}"}}"#)
}

/// The same write on purpose: with no key, with a new key each time, and under one key.
fn repeated_writes(traffic: &mut Traffic, dice: &mut Dice, id: &str) {
    for keys in ["none", "new", "one"] {
        let route = if keys == "one" { format!("POST /notes/{id}") } else { "POST /pay".to_owned() };
        for number in 0..dice.between(2, MOST_REPEATS) {
            let write = ask(&route, receipt(id, number)).body(JSON, format!(r#"{{"for":"{id}-{keys}"}}"#));
            traffic.then(match keys {
                "new" => write.header(KEY, &format!("own-{id}-{number}")),
                "one" => write.header(KEY, &format!("own-{id}")),
                _ => write,
            });
        }
    }
}

fn concurrent_writes(traffic: &mut Traffic, dice: &mut Dice, id: &str) {
    let write = |number| ask("POST /pay", receipt(id, number)).body(JSON, format!(r#"{{"for":"{id}"}}"#));
    traffic.steps.push((0..dice.between(2, MOST_REPEATS)).map(write).collect());
}

/// Lock, unlock and lock; and make, remove and make.
fn there_and_back(traffic: &mut Traffic, dice: &mut Dice, id: &str) {
    let route = format!("{}/{id}", dice.pick(&["PUT /doors", "POST /notes"]));
    for (number, locked) in [(0, true), (1, false), (2, true)] {
        traffic.then(ask(&route, receipt(id, number)).body(JSON, format!(r#"{{"locked":{locked}}}"#)));
    }
    for number in 3..5 {
        traffic.then(ask(&format!("PUT /doors/{id}-b"), receipt(id, number)).body(JSON, "{}").status(201));
        traffic.then(ask(&format!("DELETE /doors/{id}-b"), "").status(204));
    }
}

/// Writes that differ only in a header, or only past the digits that a float keeps.
fn two_accounts(traffic: &mut Traffic, _: &mut Dice, id: &str) {
    for number in 0..2 {
        let payout = ask("POST /pay", receipt(id, number)).body(JSON, format!(r#"{{"for":"{id}"}}"#));
        traffic.then(payout.header("stripe-account", &format!("acct_{number}")));
        let body = format!(r#"{{"for":"{id}","to":12345678901234567890123456789{number}}}"#);
        traffic.then(ask("POST /pay", receipt(id, number + 2)).body(JSON, body));
    }
}

fn slow_calls(traffic: &mut Traffic, dice: &mut Dice, id: &str) {
    let calls = [
        ask(&format!("GET /orders/{id}"), receipt(id, 0)),
        ask("POST /pay", receipt(id, 1)).body(JSON, receipt(id, 1)),
        ask("POST /chat", receipt(id, 2)).body(JSON, receipt(id, 2)),
    ];
    for call in calls {
        traffic.then(call.after(dice.between(SLOWEST_WAIT_MS / 2, SLOWEST_WAIT_MS)));
    }
}

fn long_streams(traffic: &mut Traffic, dice: &mut Dice, id: &str) {
    let routes = [format!("GET /events/{id}"), "POST /chat".to_owned(), format!("POST /notes/{id}")];
    for route in routes {
        let count = dice.between(8, 20);
        let events: String = (0..count).map(|number| format!("data: {}\n\n", receipt(id, number))).collect();
        let mut stream =
            ask(&route, events + "data: [DONE]\n\n").answer_header("content-type", "text/event-stream");
        stream.response.body_ms = count * SLOWEST_WAIT_MS / 2;
        traffic.then(if route.starts_with("POST") { stream.body(JSON, receipt(id, 0)) } else { stream });
    }
    let lines: String = (0..dice.between(8, 20)).map(|number| receipt(id, number) + "\n").collect();
    traffic
        .then(ask(&format!("GET /lines/{id}"), lines).answer_header("content-type", "application/x-ndjson"));
}

fn large_bodies(traffic: &mut Traffic, dice: &mut Dice, id: &str) {
    let rows: Vec<_> = (0..dice.between(2_000, 10_000)).map(|number| receipt(id, number)).collect();
    let body =
        format!(r#"{{"id":"{id}","text":"{}","rows":[{}]}}"#, "x".repeat(LONGEST_STRING), rows.join(","));
    traffic.then(ask(&format!("GET /jobs/{id}"), body.clone()));
    traffic.then(ask(&format!("POST /notes/{id}"), receipt(id, 0)).body(JSON, body));
}

/// A status that changes, and a feed that is empty for a while and keeps its cursor.
fn polling(traffic: &mut Traffic, dice: &mut Dice, id: &str) {
    for percent in 0..dice.between(2 * MOST_REPEATS, 4 * MOST_REPEATS) {
        traffic.then(ask(&format!("GET /jobs/{id}"), format!(r#"{{"id":"{id}","percent":{percent}}}"#)));
    }
    let poll = |items: &str| {
        let page = format!(r#"{{"items":[{items}],"next":"{id}","more":true}}"#);
        ask(&format!("GET /feed/{id}?after={id}"), page)
    };
    for _ in 0..dice.between(3, MOST_REPEATS) {
        traffic.then(poll(""));
    }
    traffic.then(poll("1"));
}

/// A scroll whose cursor never changes, and an ordinary listing that is read twice.
fn paging(traffic: &mut Traffic, dice: &mut Dice, id: &str) {
    let page = |number: u64, next: Option<String>| {
        let (more, next) = (next.is_some(), serde_json::Value::from(next));
        format!(r#"{{"items":[{}],"next":{next},"more":{more}}}"#, receipt(id, number))
    };
    let last = dice.between(2 * MOST_REPEATS, MOST_PAGES - 1);
    for number in 0..=last {
        let answer = page(number, (number < last).then(|| id.to_owned()));
        traffic.then(ask("POST /scroll", answer).body(JSON, format!(r#"{{"scroll_id":"{id}"}}"#)));
    }
    for number in (0..3).chain(0..3) {
        let answer = page(number, (number < 2).then(|| format!("{id}-{}", number + 1)));
        traffic.then(ask(&format!("GET /feed/{id}?after={id}-{number}"), answer));
    }
}

/// Multipart, form and compressed requests, each of them twice.
fn packed_bodies(traffic: &mut Traffic, dice: &mut Dice, id: &str) {
    let route = format!("POST /notes/{id}");
    for number in 0..2 {
        let boundary = format!("b{:x}", dice.between(1 << 32, 1 << 48));
        let head = format!("--{boundary}\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\n");
        let tail = format!("\r\n--{boundary}--\r\n");
        let parts = [head.as_bytes(), &b"\x00\xff\r\n\x80"[..], tail.as_bytes()].concat();
        let multipart = format!("multipart/form-data; boundary={boundary}");
        traffic.then(ask(&route, receipt(id, number)).body(&multipart, parts));
        let form = "z=1&a=%7e+b&z=2";
        traffic.then(ask(&route, receipt(id, number + 2)).body("application/x-www-form-urlencoded", form));
        let plain = ask(&route, receipt(id, number + 4)).body(JSON, r#"{"packed":true}"#);
        traffic.then(Exchange { deflated: true, ..plain });
    }
}

fn odd_bodies(traffic: &mut Traffic, dice: &mut Dice, id: &str) {
    for number in 0..4 {
        let body = format!(" {{\"odd\" :{},\n\"id\": \"{id}-{number}\"}}\n", dice.odd_json());
        traffic.then(ask(&format!("GET /orders/{id}-{number}?b=%7e&a=1+2&a"), body.clone()));
        traffic.then(ask("POST /pay", body.clone()).body(JSON, body));
    }
}

fn empty_bodies(traffic: &mut Traffic, _: &mut Dice, id: &str) {
    traffic.then(ask(&format!("HEAD /orders/{id}"), ""));
    traffic.then(ask(&format!("GET /orders/{id}"), "").header("if-none-match", "\"v1\"").status(304));
    traffic.then(ask(&format!("GET /jobs/{id}"), "").header("cache-control", "max-age=60").status(204));
    traffic.then(ask(&format!("GET /files/{id}"), "").answer_header("content-type", "text/plain"));
    for _ in 0..2 {
        traffic.then(ask(&format!("POST /notes/{id}"), "").status(204));
    }
    let redirected = ask(&format!("POST /notes/{id}-b"), "").body(JSON, "{}").status(303);
    traffic.then(redirected.answer_header("location", "/orders/first"));
}

/// A service in good order says no, and later yes.
fn ordinary_refusals(traffic: &mut Traffic, _: &mut Dice, id: &str) {
    let (look, make) = (format!("GET /orders/{id}"), format!("POST /notes/{id}"));
    traffic.then(ask(&look, r#"{"error":{"code":"not_found"}}"#).status(404));
    traffic.then(ask(&make, r#"{"error":{"code":"name_taken"}}"#).body(JSON, "{}").status(409));
    traffic.then(ask(&format!("DELETE /doors/{id}"), r#"{"error":{"code":"not_found"}}"#).status(404));
    traffic.then(ask(&make, receipt(id, 0)).body(JSON, "{}").status(201));
    traffic.then(ask(&look, receipt(id, 0)));
}

fn other_formats(traffic: &mut Traffic, dice: &mut Dice, id: &str) {
    let noise: Vec<u8> = (0..500).map(|_| dice.between(0, 255) as u8).collect();
    let table = ask(&format!("GET /files/{id}.csv"), "id,name\r\n1,\"Zoë, Z.\"\r\n");
    traffic.then(table.answer_header("content-type", "text/csv"));
    let blob = ask(&format!("GET /files/{id}.bin"), noise);
    traffic.then(blob.answer_header("content-type", "application/octet-stream"));
}
