//! `bulwark mcp`: stands between an MCP client and a stdio server.
//!
//! In a trial each `tools/call` goes to Bulwark, and the server sees only the rest. While recording
//! the server runs every call, and Bulwark is told. Outside Bulwark this process becomes the server.

use std::collections::BTreeMap;
use std::io::Write;
use std::net::Ipv4Addr;
use std::process::Stdio;
use std::sync::Mutex;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::http::{Effect, Headers, Request};
use bulwark_common::limits::MAX_IMPORT_BYTES;
use bulwark_common::text::{clip, one_line};
use bulwark_core::target::Tools;
use bulwark_core::variables::is_proxy_variable;
use bulwark_http::loopback;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::{Value, json};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::{ChildStdin, ChildStdout, Command};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::launch::RECORDING_VARIABLE;
use crate::record::{RECORDER_HOST, ToolReport};

const PATH_MARKERS: [&str; 2] = ["bulwark-trial-at-", "bulwark-recording-at-"];
const CONNECTION_CLOSED: i32 = -32000;
const INTERNAL_ERROR: i32 = -32603;

/// Encodes the proxy's port as a folder name for `PATH`, one of the few variables that MCP clients pass on.
pub fn path_marker(port: u16, is_recording: bool) -> String {
    format!("{}{port}", PATH_MARKERS[usize::from(is_recording)])
}

#[derive(Clone, Copy)]
struct ProxyLink {
    port: u16,
    is_recording: bool,
}

impl ProxyLink {
    fn in_path(path: &str) -> Option<Self> {
        path.split([':', '/']).find_map(|name| {
            let kind = PATH_MARKERS.iter().position(|marker| name.starts_with(marker))?;
            Some(Self { port: name[PATH_MARKERS[kind].len()..].parse().ok()?, is_recording: kind == 1 })
        })
    }

    /// Searches the `PATH` of each ancestor, as a client may replace ours. A miss would run the real tools.
    fn in_ancestors() -> Option<Self> {
        let parent = |pid: &u32| {
            let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
            status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
        };
        std::iter::successors(Some(std::process::id()), parent).find_map(|pid| {
            let environment = std::fs::read(format!("/proc/{pid}/environ")).ok()?;
            Self::in_path(
                String::from_utf8_lossy(&environment)
                    .split('\0')
                    .find_map(|entry| entry.strip_prefix("PATH="))?,
            )
        })
    }

    async fn post(self, host: &str, path: &str, body: Vec<u8>) -> Result<http::Response<Incoming>> {
        let headers = Headers::content_type("application/json");
        let request =
            Request { service: 0, method: "POST".into(), path: path.into(), headers, body: body.into() };
        loopback::send(TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await?, host, &request).await
    }
}

struct McpWrapper {
    link: ProxyLink,
    host: String,
    /// While recording: the calls that the server is working on, by id.
    pending: Mutex<BTreeMap<String, (String, Instant)>>,
}

/// Replaces this process with the server. Returns only if the server cannot be run.
fn exec_server(mut server: std::process::Command) -> std::io::Error {
    #[cfg(unix)]
    return std::os::unix::process::CommandExt::exec(&mut server);
    #[cfg(not(unix))]
    server.status().map_or_else(|error| error, |status| std::process::exit(status.code().unwrap_or(1)))
}

/// Runs and wraps the MCP server, then exits with its code. Returns only if the server cannot be run.
pub fn wrap_mcp_server(name: &str, command: &[String]) -> Result<std::convert::Infallible> {
    let cannot_run = |error| InputError::new(format!("cannot run `{}`: {error}", command[0]));
    let mut server = std::process::Command::new(&command[0]);
    server.args(&command[1..]);
    let link = std::env::var("PATH")
        .ok()
        .and_then(|path| ProxyLink::in_path(&path))
        .or_else(ProxyLink::in_ancestors);
    let Some(link) = link else { return Err(cannot_run(exec_server(server)).into()) };
    if link.is_recording {
        // What a tool does inside is no part of a trial, so it is not recorded.
        let is_ours =
            |name: &String| is_proxy_variable(name) || name == Tools::VARIABLE || name == RECORDING_VARIABLE;
        let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        names.filter(is_ours).for_each(|name| _ = server.env_remove(name));
    }
    let wrapper = McpWrapper { link, host: Tools::Mcp.host(name), pending: Mutex::default() };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let status = runtime.block_on(async {
        let mut server =
            Command::from(server).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().map_err(cannot_run)?;
        let (input, output) = (server.stdin.take().expect("piped"), server.stdout.take().expect("piped"));
        let mut from_server = std::pin::pin!(wrapper.relay_from_server(output));
        tokio::select! {
            () = wrapper.relay_from_client(input) => from_server.await,
            () = &mut from_server => {}
        }
        anyhow::Ok(server.wait().await?)
    })?;
    // Exit directly, since dropping the runtime would wait for a read of stdin.
    std::process::exit(status.code().unwrap_or(1))
}

async fn next_line(reader: &mut (impl AsyncBufRead + Unpin)) -> Option<Vec<u8>> {
    let mut line = Vec::new();
    reader
        .take(MAX_IMPORT_BYTES)
        .read_until(b'\n', &mut line)
        .await
        .ok()
        .filter(|read| *read > 0)
        .map(|_| line)
}

/// Writes a message to the client as one line, which is how MCP frames messages on stdio.
fn write_to_client(message: &[u8]) {
    let line: Vec<u8> =
        message.iter().copied().filter(|byte| !matches!(byte, b'\r' | b'\n')).chain(*b"\n").collect();
    let mut stdout = std::io::stdout().lock();
    let _ = stdout.write_all(&line).and_then(|()| stdout.flush());
}

impl McpWrapper {
    async fn relay_from_client(&self, mut server: ChildStdin) {
        let (mut client, mut calls, mut handles) =
            (BufReader::new(tokio::io::stdin()), JoinSet::new(), BTreeMap::new());
        while let Some(line) = next_line(&mut client).await {
            let message: Value = serde_json::from_slice(&line).unwrap_or_default();
            let is_call = |message: &Value| message["method"] == "tools/call";
            // Old versions of the protocol allow a batch, which must not slip past to the real tools.
            let batch = message.as_array().filter(|batch| batch.iter().any(is_call));
            let alone = batch
                .map(|batch| batch.iter().map(|item| (item, format!("{item}\n").into_bytes())).collect());
            for (message, line) in alone.unwrap_or_else(|| vec![(&message, line)]) {
                let id = message["id"].to_string();
                if is_call(message) && !self.link.is_recording {
                    while calls.try_join_next().is_some() {}
                    handles.retain(|_, handle: &mut tokio::task::AbortHandle| !handle.is_finished());
                    handles.insert(
                        id,
                        calls.spawn(call_tool_in_trial(
                            self.link,
                            self.host.clone(),
                            message["id"].clone(),
                            line,
                        )),
                    );
                    continue;
                }
                if is_call(message) {
                    let request = String::from_utf8_lossy(line.trim_ascii()).into();
                    self.pending.lock().expect("no holder panics").insert(id, (request, Instant::now()));
                } else if message["method"] == "notifications/cancelled" {
                    handles
                        .remove(&message["params"]["requestId"].to_string())
                        .iter()
                        .for_each(|call| call.abort());
                }
                let _ = server.write_all(&line).await;
            }
        }
        while calls.join_next().await.is_some() {}
    }

    async fn relay_from_server(&self, server: ChildStdout) {
        let (mut server, mut read_only) = (BufReader::new(server), BTreeMap::new());
        while let Some(line) = next_line(&mut server).await {
            let message: Value = serde_json::from_slice(&line).unwrap_or_default();
            for tool in message["result"]["tools"].as_array().into_iter().flatten() {
                read_only.insert(tool["name"].to_string(), tool["annotations"]["readOnlyHint"].as_bool());
            }
            let answered =
                || self.pending.lock().expect("no holder panics").remove(&message["id"].to_string());
            // Report the call before passing the result on, since the client may exit once it has it.
            if let Some((request, asked)) = message.get("method").is_none().then(answered).flatten() {
                let tool =
                    serde_json::from_str::<Value>(&request).unwrap_or_default()["params"]["name"].to_string();
                let report = ToolReport {
                    url: format!("http://{}/mcp", self.host),
                    request,
                    status: 200,
                    response: String::from_utf8_lossy(line.trim_ascii()).into(),
                    latency_ms: asked.elapsed().as_millis() as u64,
                    effect: read_only
                        .get(&tool)
                        .copied()
                        .flatten()
                        .map(|is| if is { Effect::Read } else { Effect::Write }),
                };
                let _ = self
                    .link
                    .post(RECORDER_HOST, "/", serde_json::to_vec(&report).expect("plain data"))
                    .await;
            }
            write_to_client(&line);
        }
    }
}

/// Sends a tool call to the trial, and relays the reply. Bad statuses and disconnects become JSON-RPC errors.
async fn call_tool_in_trial(link: ProxyLink, host: String, id: Value, request: Vec<u8>) {
    let fail = |code: i32, message: String| {
        write_to_client(
            json!({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message}})
                .to_string()
                .as_bytes(),
        );
    };
    let relay = async {
        let response = link.post(&host, "/mcp", request.trim_ascii().into()).await.ok()?;
        let is_stream = Headers::from_map(response.headers()).ok()?.has_content_type("text/event-stream");
        let (status, mut body, mut unread) = (response.status(), response.into_body(), Vec::new());
        let mut is_answered = false;
        while let Some(frame) = body.frame().await {
            unread.extend(frame.ok()?.into_data().unwrap_or_default());
            while let Some(end) = unread.iter().position(|byte| is_stream && *byte == b'\n') {
                if let Some(data) = unread[..end].strip_prefix(b"data:") {
                    is_answered |= serde_json::from_slice::<Value>(data)
                        .is_ok_and(|message| message.get("method").is_none());
                    write_to_client(data.trim_ascii());
                }
                unread.drain(..=end);
            }
        }
        match status.is_success() {
            true if is_stream => return is_answered.then_some(()),
            true => write_to_client(&unread),
            false => fail(
                INTERNAL_ERROR,
                format!("{status}: {}", clip(&one_line(&String::from_utf8_lossy(&unread)), 500)),
            ),
        }
        Some(())
    };
    if relay.await.is_none() {
        fail(CONNECTION_CLOSED, "Connection closed".into());
    }
}
