//! Runs one program in a sandbox of its own, and collects what it prints.

use std::io::Read;
use std::path::Path;
use std::process::Output;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;

use crate::{Program, Sandbox, Settings};

/// What a program prints on one stream past this is dropped.
const MAX_OUTPUT_BYTES: u64 = 1 << 30;

fn read_all(mut stream: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = stream.by_ref().take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes);
    let _ = std::io::copy(&mut stream, &mut std::io::sink());
    bytes
}

/// Runs a program to its end. Returns `None` if it was killed at the time limit.
pub fn run_to_end(
    supervisor: &Path,
    settings: &Settings,
    program: &Program,
    limit: Duration,
) -> Result<Option<Output>> {
    let (sandbox, _) = Sandbox::open(supervisor, settings)?;
    let (process, streams) = sandbox.spawn(program, |_| Vec::new())?;
    drop(streams.stdin);
    let (done, ended) = mpsc::channel();
    let stdout = std::thread::spawn(move || read_all(streams.stdout));
    std::thread::spawn(move || {
        let (stderr, stdout) = (read_all(streams.stderr), stdout.join().unwrap_or_default());
        let _ = done.send(process.wait_blocking().map(|status| Output { status, stdout, stderr }));
    });
    ended.recv_timeout(limit).ok().transpose()
}
