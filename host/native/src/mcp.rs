//! `bulwark mcp`: stands between an MCP client and a stdio server.
//!
//! In a trial each `tools/call` goes to Bulwark, and the server sees only the rest. While recording
//! the server runs every call, and Bulwark is told. Behind shield it runs a call whenever the fixes let one out.
//! Outside Bulwark this process becomes the server.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::Stdio;
use std::sync::Arc;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::http::{Effect, Headers};
use bulwark_common::json::items;
use bulwark_common::limits::MAX_IMPORT_BYTES;
use bulwark_core::target::Tools;
use bulwark_core::variables::is_proxy_variable;
use bulwark_protocols::jsonrpc::is_tool_call;
use bulwark_protocols::sse;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStdout, Command};
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::Instant;

use crate::NetworkAccess;
use crate::environment::RUNS_VARIABLE;
use crate::mcp_call::{ToolCall, failure};
use crate::mcp_shielded::ShieldedCalls;
use crate::tool_link::{ProxyLink, RECORDER_HOST, RECORDING_VARIABLE, SHIELDED_VARIABLE, ToolReport};

/// The key in a call's `_meta` under which the hooks name the run of a server.
const RUN_KEY: &str = "bulwark/run";

struct McpWrapper {
    link: ProxyLink,
    host: String,
    /// While recording: the calls that the server is working on, by id, each with its tool and its text.
    pending: Mutex<BTreeMap<String, (String, String, Instant)>>,
    /// The effect that the server has declared for each tool.
    effects: Mutex<BTreeMap<String, Option<Effect>>>,
    shielded: Arc<ShieldedCalls>,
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
    let cannot_run = |error| {
        InputError::new(format!("cannot run `{}`: {error}", command[0]))
            .hint("put the server's program on PATH or give its path, and pass each argument separately")
    };
    let mut server = std::process::Command::new(&command[0]);
    server.args(&command[1..]);
    let Some(link) = ProxyLink::find() else { return Err(cannot_run(exec_server(server)).into()) };
    if matches!(link.network, NetworkAccess::Recording | NetworkAccess::Shielded) {
        // What a tool does inside is no part of a trial, so it is neither recorded nor shielded.
        let own = [Tools::VARIABLE, RECORDING_VARIABLE, SHIELDED_VARIABLE, RUNS_VARIABLE];
        for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
            if is_proxy_variable(&name) || own.contains(&&*name) {
                server.env_remove(name);
            }
        }
    }
    let host = Tools::Mcp.host(name);
    let (to_server, mut lines) = mpsc::unbounded_channel::<Vec<u8>>();
    let wrapper = McpWrapper::new(link, host);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let status = runtime.block_on(async {
        let mut server =
            Command::from(server).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().map_err(cannot_run)?;
        let (mut input, output) = (server.stdin.take().expect("piped"), server.stdout.take().expect("piped"));
        let mut from_server = std::pin::pin!(wrapper.relay_from_server(output));
        // The server's input ends once the client's has, and no call is left that could write to it.
        tokio::spawn(async move {
            while let Some(line) = lines.recv().await {
                let _ = input.write_all(&line).await;
            }
        });
        tokio::select! {
            () = wrapper.relay_from_client(to_server) => from_server.await,
            () = &mut from_server => {}
        }
        anyhow::Ok(server.wait().await?)
    })?;
    // Exit directly, since dropping the runtime would wait for a read of stdin.
    std::process::exit(status.code().unwrap_or(1))
}

async fn next_line(reader: &mut (impl AsyncBufRead + Unpin)) -> Option<Vec<u8>> {
    let mut line = Vec::new();
    let read = reader.take(MAX_IMPORT_BYTES).read_until(b'\n', &mut line).await.ok()?;
    (read > 0).then_some(line)
}

/// Writes a message to the client as one line, which is how MCP frames messages on stdio.
fn write_to_client(message: &[u8]) {
    let line: Vec<u8> =
        message.iter().copied().filter(|byte| !matches!(byte, b'\r' | b'\n')).chain(*b"\n").collect();
    let mut stdout = std::io::stdout().lock();
    let _ = stdout.write_all(&line).and_then(|()| stdout.flush());
}

/// Returns the messages of a line, each with its own line. Old versions of the protocol allow a batch, which
/// is split if it has a tool call, so that the call cannot slip past to the real tools.
fn split_batch(line: Vec<u8>) -> Vec<(Vec<u8>, Value)> {
    match serde_json::from_slice(&line).unwrap_or_default() {
        Value::Array(batch) if batch.iter().any(is_tool_call) => {
            batch.into_iter().map(|message| (format!("{message}\n").into(), message)).collect()
        }
        message => vec![(line, message)],
    }
}

/// Takes the name of a call's run out of its message and its line.
fn take_run(line: &mut Vec<u8>, message: &mut Value) -> Option<String> {
    let meta = message.pointer_mut("/params/_meta")?.as_object_mut()?;
    let run = meta.remove(RUN_KEY)?;
    if meta.is_empty() {
        message["params"].as_object_mut()?.remove("_meta");
    }
    *line = format!("{message}\n").into();
    run.as_str().map(String::from)
}

impl McpWrapper {
    fn new(link: ProxyLink, host: String) -> Self {
        Self { link, host, pending: Mutex::default(), effects: Mutex::default(), shielded: Arc::default() }
    }

    async fn relay_from_client(&self, server: UnboundedSender<Vec<u8>>) {
        let (mut client, mut calls) = (BufReader::new(tokio::io::stdin()), JoinSet::new());
        let mut handles = BTreeMap::<String, AbortHandle>::new();
        while let Some(line) = next_line(&mut client).await {
            for (mut line, mut message) in split_batch(line) {
                let run = take_run(&mut line, &mut message);
                if is_tool_call(&message) && self.link.network != NetworkAccess::Recording {
                    while calls.try_join_next().is_some() {}
                    handles.retain(|_, handle| !handle.is_finished());
                    let (link, host, id) = (self.link, self.host.clone(), message["id"].clone());
                    let (key, call) = (id.to_string(), ToolCall { link, host, id, line, run });
                    let handle = match link.network {
                        NetworkAccess::Shielded => {
                            calls.spawn(self.shielded.clone().call(call, server.clone(), write_to_client))
                        }
                        _ => calls.spawn(call_tool(call, write_to_client)),
                    };
                    handles.insert(key, handle);
                    continue;
                }
                if is_tool_call(&message) {
                    self.note_call(&message, &line);
                } else if message["method"] == "notifications/cancelled"
                    && let Some(call) = handles.remove(&message["params"]["requestId"].to_string())
                {
                    call.abort();
                }
                let _ = server.send(line);
            }
        }
        while calls.join_next().await.is_some() {}
    }

    fn note_call(&self, call: &Value, line: &[u8]) {
        let (tool, text) = (call["params"]["name"].to_string(), String::from_utf8_lossy(line.trim_ascii()));
        self.pending.lock().insert(call["id"].to_string(), (tool, text.into(), Instant::now()));
    }

    /// Reads a line from the server. Returns a report for the recorder if it answers a pending call.
    fn note_reply(&self, line: &[u8]) -> Option<ToolReport> {
        let message: Value = serde_json::from_slice(line).ok()?;
        let mut effects = self.effects.lock();
        for tool in items(&message["result"]["tools"]) {
            let read_only = tool["annotations"]["readOnlyHint"].as_bool();
            let effect = read_only.map(|read_only| if read_only { Effect::Read } else { Effect::Write });
            effects.insert(tool["name"].to_string(), effect);
        }
        let id = message.get("method").is_none().then(|| message["id"].to_string())?;
        let (tool, request, asked) = self.pending.lock().remove(&id)?;
        Some(ToolReport {
            url: format!("http://{}/mcp", self.host),
            request,
            status: 200,
            response: String::from_utf8_lossy(line.trim_ascii()).into(),
            latency_ms: asked.elapsed().as_millis() as u64,
            effect: effects.get(&tool).copied().flatten(),
        })
    }

    async fn relay_from_server(&self, server: ChildStdout) {
        let mut server = BufReader::new(server);
        while let Some(line) = next_line(&mut server).await {
            // Report the call before passing the result on, since the client may exit once it has it.
            if let Some(report) = self.note_reply(&line) {
                let report = serde_json::to_vec(&report).expect("plain data");
                let _ = self.link.post(RECORDER_HOST, "/", report, None).await;
            }
            if !self.shielded.take_reply(&line) {
                write_to_client(&line);
            }
        }
    }
}

/// Sends a tool call to the trial, and relays the reply. Bad statuses and disconnects become JSON-RPC errors.
async fn call_tool(ToolCall { link, host, id, line, run }: ToolCall, write: impl Fn(&[u8])) {
    let relay = async {
        let response = link.post(&host, "/mcp", line.trim_ascii().into(), run.as_deref()).await.ok()?;
        let is_stream = Headers::from_map(response.headers()).ok()?.has_content_type(sse::CONTENT_TYPE);
        let (status, mut body, mut unread) = (response.status(), response.into_body(), Vec::new());
        let mut is_answered = false;
        while let Some(frame) = body.frame().await {
            unread.extend(frame.ok()?.into_data().unwrap_or_default());
            while let Some(end) = unread.iter().position(|byte| is_stream && *byte == b'\n') {
                if let Some(data) = sse::data(&unread[..end]) {
                    is_answered |= serde_json::from_slice::<Value>(data)
                        .is_ok_and(|message| message.get("method").is_none());
                    write(data.trim_ascii());
                }
                unread.drain(..=end);
            }
        }
        if !status.is_success() {
            write(&failure(&id, Some((status, &unread))));
        } else if is_stream {
            return is_answered.then_some(());
        } else {
            write(&unread);
        }
        Some(())
    };
    if relay.await.is_none() {
        write(&failure(&id, None));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tokio::net::TcpListener;

    use super::*;

    const CALL: &str = r#"{"id":1,"method":"tools/call","params":{"name":"refund"}}"#;

    #[test]
    fn only_a_batch_with_a_tool_call_is_split() {
        let lines = |line: &str| {
            Vec::from_iter(
                split_batch(line.into()).into_iter().map(|(line, _)| String::from_utf8(line).unwrap()),
            )
        };
        assert_eq!(
            lines(&format!("[{{\"id\": 0}}, {CALL}]\n")),
            ["{\"id\":0}\n".to_owned(), format!("{CALL}\n")]
        );
        for whole in ["[{\"id\": 0}, {\"id\": 2}]\n", "{\"method\": \"tools/call\"}\r\n", "no JSON\n"] {
            assert_eq!(lines(whole), [whole]);
        }
    }

    #[test]
    fn a_recorded_call_is_reported_once_with_its_tools_effect() {
        let wrapper =
            McpWrapper::new(ProxyLink { port: 0, network: NetworkAccess::Recording }, "pay.invalid".into());
        let reply = |line: &str| wrapper.note_reply(line.as_bytes());
        let tools = r#"{"id":0,"result":{"tools":[{"name":"refund","annotations":{"readOnlyHint":false}}]}}"#;
        assert!(reply(tools).is_none());
        wrapper.note_call(&serde_json::from_str(CALL).unwrap(), format!("{CALL}\n").as_bytes());
        // A request from the server has ids of its own, and the string "1" is not the number.
        assert!(reply(r#"{"id":1,"method":"ping"}"#).is_none() && reply(r#"{"id":"1"}"#).is_none());
        let report = reply("{\"id\":1}\n").unwrap();
        assert_eq!(
            [report.url, report.request, report.response],
            ["http://pay.invalid/mcp", CALL, "{\"id\":1}"]
        );
        assert_eq!(report.effect, Some(Effect::Write));
        assert!(reply("{\"id\":1}").is_none());
    }

    /// Calls a tool in a trial that answers with `response`, and returns the messages that the client gets.
    async fn call(response: &str) -> Vec<Value> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let link =
            ProxyLink { port: listener.local_addr().unwrap().port(), network: NetworkAccess::Isolated };
        let trial = async {
            let (mut stream, mut request) = (listener.accept().await.unwrap().0, Vec::new());
            while !request.ends_with(CALL.as_bytes()) {
                request.push(stream.read_u8().await.unwrap());
            }
            assert!(request.starts_with(b"POST /mcp HTTP/1.1\r\n"));
            stream.write_all(response.as_bytes()).await.unwrap();
        };
        let messages = Mutex::new(Vec::new());
        let write = |message: &[u8]| messages.lock().push(serde_json::from_slice(message).unwrap());
        let call = ToolCall { link, host: "pay.invalid".into(), id: json!(1), line: CALL.into(), run: None };
        tokio::join!(trial, call_tool(call, write));
        messages.into_inner()
    }

    fn error(code: i32, message: &str) -> Value {
        json!({"jsonrpc": "2.0", "id": 1, "error": {"code": code, "message": message}})
    }

    #[tokio::test]
    async fn a_fault_reaches_the_client_as_a_json_rpc_error() {
        assert_eq!(call("HTTP/1.1 200 OK\r\n\r\n{\"id\":1}").await, [json!({"id": 1})]);
        assert_eq!(
            call("HTTP/1.1 503 No\r\n\r\nbusy").await,
            [error(-32603, "503 Service Unavailable: busy")]
        );
        for broken in ["", "HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{\"id\""] {
            assert_eq!(call(broken).await, [error(-32000, "Connection closed")]);
        }
    }

    #[tokio::test]
    async fn a_stream_must_hold_the_answer() {
        let start =
            "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\ndata: {\"method\":\"log\"}\n\n";
        let (log, whole) =
            (json!({"method": "log"}), format!("{start}event: message\r\ndata:{{\"id\":1}}\r\n\r\n"));
        assert_eq!(call(&whole).await, [log.clone(), json!({"id": 1})]);
        assert_eq!(call(start).await, [log, error(-32000, "Connection closed")]);
    }
}
