//! How a tool wrapper in the agent's process tree finds Bulwark, and what it tells the recorder.

use std::net::Ipv4Addr;

use anyhow::Result;
use bulwark_common::http::{Effect, Headers, Request};
use bulwark_http::loopback;
use bytes::Bytes;
use hyper::body::Incoming;
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;

pub const RECORDING_VARIABLE: &str = "BULWARK_RECORDING";
/// The tool wrappers run the real tool themselves, and send a [`ToolReport`] here.
pub const RECORDER_HOST: &str = "recorder.invalid";
const PATH_MARKERS: [&str; 2] = ["bulwark-trial-at-", "bulwark-recording-at-"];

#[derive(Serialize, Deserialize)]
pub struct ToolReport {
    pub url: String,
    pub request: String,
    pub status: u16,
    pub response: String,
    pub latency_ms: u64,
    pub effect: Option<Effect>,
}

pub fn json_post(path: &str, body: Bytes) -> Request {
    let headers = Headers::content_type("application/json");
    Request { method: "POST".into(), path: path.into(), headers, body }
}

#[derive(Clone, Copy)]
pub struct ProxyLink {
    pub port: u16,
    pub is_recording: bool,
}

impl ProxyLink {
    /// Encodes the link as a folder name for `PATH`, one of the few variables that MCP clients pass on.
    pub fn path_marker(self) -> String {
        format!("{}{}", PATH_MARKERS[usize::from(self.is_recording)], self.port)
    }

    pub fn in_path(path: &str) -> Option<Self> {
        path.split([':', '/']).find_map(|name| {
            let kind = PATH_MARKERS.iter().position(|marker| name.starts_with(marker))?;
            Some(Self { port: name[PATH_MARKERS[kind].len()..].parse().ok()?, is_recording: kind == 1 })
        })
    }

    /// Searches this process's `PATH` and then each ancestor's, as a client may replace ours. A miss would
    /// run the real tools.
    pub fn find() -> Option<Self> {
        let parent = |pid: &u32| {
            let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
            status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
        };
        let in_process = |pid| {
            let environment = std::fs::read(format!("/proc/{pid}/environ")).ok()?;
            let environment = String::from_utf8_lossy(&environment);
            Self::in_path(environment.split('\0').find_map(|entry| entry.strip_prefix("PATH="))?)
        };
        Self::in_path(&std::env::var("PATH").unwrap_or_default())
            .or_else(|| std::iter::successors(Some(std::process::id()), parent).find_map(in_process))
    }

    pub async fn post(self, host: &str, path: &str, body: Vec<u8>) -> Result<http::Response<Incoming>> {
        let request = json_post(path, body.into());
        loopback::send(TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await?, host, &request).await
    }
}
