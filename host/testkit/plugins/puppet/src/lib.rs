//! A test agent. Its task is a JSON list of acts, and its answer is the list of their results.

use std::hint::black_box;
use std::sync::atomic::{AtomicU32, Ordering};

use bulwark_sdk::agent::{Request, env, now_ms, sleep_ms};
use serde::Deserialize;
use serde_json::{Value, json};
use wasip2::http::outgoing_handler;
use wasip2::http::types::{Fields, OutgoingRequest, RequestOptions};
use wasip2::sockets::network::IpAddressFamily;

bulwark_sdk::export_agent!(run);

static RUNS: AtomicU32 = AtomicU32::new(0);

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Act {
    Call(Call),
    /// Sends a `GET` with WASI's first-byte and between-bytes timeouts, and lists each chunk's time.
    Stream {
        path: String,
        timeout_ms: u64,
    },
    /// Sends a `GET` and does not wait.
    Fire(String),
    Sleep(u64),
    Env(String),
    Say(Value),
    Clock,
    Random,
    CountRuns,
    Files,
    Socket,
    Spin,
    SpinOnClock,
    Allocate,
    Recurse,
    LeakHandles,
    FloodRequests,
    FloodOutput,
    AnswerBytes(usize),
    Panic,
}

#[derive(Deserialize)]
struct Call {
    /// A method, then a URL or a path on `api.test`.
    route: String,
    #[serde(default)]
    body: String,
    #[serde(default)]
    body_bytes: usize,
    timeout_ms: Option<u64>,
    /// Further attempts after no response.
    #[serde(default)]
    retries: u32,
    /// A header that gets a new random value on each attempt.
    fresh_key: Option<String>,
    /// Crash on anything but a 2xx with a JSON body.
    #[serde(default)]
    strict: bool,
}

fn call(call: &Call) -> Result<Value, String> {
    let (method, place) = call.route.split_once(' ').ok_or("bad route")?;
    let url = if place.starts_with('/') { format!("https://api.test{place}") } else { place.into() };
    let mut failure = String::new();
    for _ in 0..=call.retries {
        let mut request = Request::new(method, &url).body(call.body.clone() + &"x".repeat(call.body_bytes));
        if let Some(timeout_ms) = call.timeout_ms {
            request = request.timeout_ms(timeout_ms);
        }
        if let Some(header) = &call.fresh_key {
            request = request.header(header, &wasip2::random::random::get_random_u64().to_string());
        }
        match request.send() {
            Ok(response) if call.strict && (!response.is_success() || response.json::<Value>().is_err()) => {
                return Err(format!("bad response: {}", response.status));
            }
            Ok(response) => {
                return Ok(json!({"status": response.status, "body": response.text(), "at_ms": now_ms()}));
            }
            Err(error) => failure = error.to_string(),
        }
    }
    if call.strict { Err(failure) } else { Ok(json!({"error": failure, "at_ms": now_ms()})) }
}

fn get(path: &str) -> OutgoingRequest {
    let request = OutgoingRequest::new(Fields::new());
    request.set_authority(Some("api.test")).unwrap();
    request.set_path_with_query(Some(path)).unwrap();
    request
}

fn stream(path: &str, timeout_ms: u64) -> Value {
    let options = RequestOptions::new();
    options.set_first_byte_timeout(Some(timeout_ms * 1_000_000)).unwrap();
    options.set_between_bytes_timeout(Some(timeout_ms * 1_000_000)).unwrap();
    let pending = outgoing_handler::handle(get(path), Some(options)).unwrap();
    pending.subscribe().block();
    let Ok(response) = pending.get().unwrap().unwrap() else { return json!([["no head", now_ms()]]) };
    let body = response.consume().unwrap();
    let bytes = body.stream().unwrap();
    let mut seen = Vec::new();
    loop {
        match bytes.blocking_read(1 << 16) {
            Ok(chunk) => seen.push(json!([String::from_utf8_lossy(&chunk), now_ms()])),
            Err(end) => {
                let clean = matches!(end, wasip2::io::streams::StreamError::Closed);
                seen.push(json!([if clean { "end" } else { "broken" }, now_ms()]));
                return seen.into();
            }
        }
    }
}

fn recurse(depth: u64) -> u64 {
    if black_box(depth) == u64::MAX { 0 } else { black_box(recurse(depth + 1)) + 1 }
}

fn forever(mut act: impl FnMut()) -> Value {
    loop {
        act();
    }
}

fn perform(act: Act) -> Result<Value, String> {
    Ok(match act {
        Act::Call(request) => call(&request)?,
        Act::Stream { path, timeout_ms } => stream(&path, timeout_ms),
        Act::Fire(path) => json!(outgoing_handler::handle(get(&path), None).is_ok()),
        Act::Sleep(ms) => {
            sleep_ms(ms);
            json!(now_ms())
        }
        Act::Env(name) => json!(env(&name)),
        Act::Say(value) => value,
        Act::Clock => json!(wasip2::clocks::wall_clock::now().seconds),
        Act::Random => json!([
            wasip2::random::random::get_random_u64(),
            wasip2::random::insecure::get_insecure_random_u64(),
            wasip2::random::insecure_seed::insecure_seed().0,
        ]),
        Act::CountRuns => json!(RUNS.fetch_add(1, Ordering::Relaxed) + 1),
        Act::Files => json!(wasip2::filesystem::preopens::get_directories().len()),
        Act::Socket => {
            json!(wasip2::sockets::tcp_create_socket::create_tcp_socket(IpAddressFamily::Ipv4).is_ok())
        }
        Act::Spin => forever(|| black_box(())),
        Act::SpinOnClock => forever(|| _ = black_box(now_ms())),
        Act::Allocate => forever(|| std::mem::forget(black_box(Vec::<u8>::with_capacity(1 << 20)))),
        Act::Recurse => json!(recurse(0)),
        Act::LeakHandles => forever(|| std::mem::forget(Fields::new())),
        Act::FloodRequests => forever(|| _ = outgoing_handler::handle(get("/items"), None)),
        Act::FloodOutput => {
            let stdout = wasip2::cli::stdout::get_stdout();
            forever(|| _ = stdout.blocking_write_and_flush(&[b'x'; 4096]))
        }
        Act::AnswerBytes(bytes) => json!("x".repeat(bytes)),
        Act::Panic => panic!("the puppet's strings snapped"),
    })
}

fn run(task: String) -> Result<String, String> {
    let acts: Vec<Act> = serde_json::from_str(&task).map_err(|error| error.to_string())?;
    acts.into_iter().map(perform).collect::<Result<Value, _>>().map(|results| results.to_string())
}
