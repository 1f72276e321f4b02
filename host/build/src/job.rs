//! One build in progress: its scratch folder, and the programs that it runs.
//!
//! The TypeScript and Python SDKs each hold a builder. This crate runs its own copy of that builder, with
//! `--kind`, `--entry`, `--out`, `--wit`, `--wasi`, `--cache` and `--report`. The report is JSON. It holds
//! the `inputs` that went in and any `warnings`, or else an `error` and its `hint`. Anything else means that
//! the builder itself failed.
//!
//! The TypeScript builder uses esbuild and componentize-js, and the Python builder uses componentize-py.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, anyhow};
use bulwark_common::InputError;
use bulwark_common::limits::MAX_COMPONENT_BYTES;
use bulwark_common::temp::TempFolder;
use bulwark_core::build_spec::Kind;
use serde::Deserialize;

use crate::{ComponentBuilder, embedded};

/// How many lines are shown from the end of a failed program's output.
const LOG_LINES: usize = 100;

pub struct BuildJob<'a> {
    pub builder: &'a ComponentBuilder,
    /// The target's folder, as an absolute path with no links.
    pub folder: PathBuf,
    pub kind: Kind,
    pub scratch: TempFolder,
}

pub struct BuildOutput {
    pub bytes: Vec<u8>,
    /// The source files that the build read.
    pub inputs: Vec<PathBuf>,
    pub warnings: Vec<String>,
}

/// The JSON report that an SDK's builder writes.
#[derive(Deserialize, Default)]
#[serde(default)]
struct SdkBuilderReport {
    inputs: Vec<PathBuf>,
    warnings: Vec<String>,
    error: Option<String>,
    hint: Option<String>,
}

/// Makes a path absolute. It resolves links except on Windows, where that adds a prefix that Node refuses.
pub fn real_path(path: &Path) -> std::io::Result<PathBuf> {
    if cfg!(windows) { std::path::absolute(path) } else { path.canonicalize() }
}

impl<'a> BuildJob<'a> {
    pub fn new(builder: &'a ComponentBuilder, folder: &Path, kind: Kind) -> Result<Self> {
        let scratch = TempFolder::new("build").context("cannot make a temporary folder")?;
        let job = Self { builder, folder: real_path(folder)?, kind, scratch };
        std::fs::write(job.start_marker(), "")?;
        Ok(job)
    }

    /// Returns the path of a file whose date marks the build's start, by the file system's own clock.
    pub fn start_marker(&self) -> PathBuf {
        self.scratch.path().join("started")
    }

    pub fn output_path(&self) -> PathBuf {
        self.scratch.path().join("out.wasm")
    }

    /// Runs the builder of the TypeScript or the Python SDK, which take the same arguments.
    pub fn run_builder(&self, builder: &mut Command, entry: &Path, cache: &Path) -> Result<BuildOutput> {
        let [wit, wasi, report] = ["wit", "wasi", "report.json"].map(|name| self.scratch.path().join(name));
        embedded::unpack("wit", &wit)?;
        embedded::unpack("sdk/wasi", &wasi)?;
        std::fs::create_dir_all(cache)?;
        builder.arg("--entry").arg(entry).arg("--out").arg(self.output_path());
        builder.arg("--wit").arg(wit).arg("--wasi").arg(wasi);
        builder.arg("--cache").arg(cache).arg("--report").arg(&report);
        builder.args(["--kind", self.kind.name()]);
        let output = run(builder.current_dir(entry.parent().unwrap_or(entry)))?;

        let report = std::fs::read(report).ok().and_then(|text| serde_json::from_slice(&text).ok());
        match report {
            Some(SdkBuilderReport { error: Some(message), hint, .. }) => {
                Err(InputError { message, hint, location: None }.into())
            }
            Some(SdkBuilderReport { inputs, warnings, .. }) if output.status.success() => {
                Ok(BuildOutput { bytes: read_component(&self.output_path())?, inputs, warnings })
            }
            _ => {
                print_output_tail(&output);
                Err(anyhow!("the SDK's builder failed ({})", output.status))
            }
        }
    }
}

pub fn run(command: &mut Command) -> Result<Output, InputError> {
    let (output, program) = (command.stdin(Stdio::null()).output(), command.get_program().display());
    output.map_err(|error| InputError::new(format!("cannot run {program}: {error}")))
}

/// Runs a command. If it fails, this shows its output and returns the error "`what` failed".
pub fn run_checked(command: &mut Command, what: &str) -> Result<(), InputError> {
    let output = run(command)?;
    if output.status.success() {
        return Ok(());
    }
    print_output_tail(&output);
    Err(InputError::new(format!("{what} failed ({}); its output is above", output.status)))
}

/// Prints the end of a program's output to stderr, without control characters.
pub fn print_output_tail(output: &Output) {
    let log = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes)).concat();
    let lines: Vec<_> = log.lines().collect();
    for line in &lines[lines.len().saturating_sub(LOG_LINES)..] {
        let line = line.replace(|found: char| found.is_control() && found != '\t', "");
        let _ = writeln!(std::io::stderr(), "{line}");
    }
}

pub fn read_component(path: &Path) -> Result<Vec<u8>, InputError> {
    let refuse = |cause: String| InputError::new(format!("the build's output {cause}"));
    let size = path.metadata().map_err(|_| refuse("is missing".into()))?.len();
    if size > MAX_COMPONENT_BYTES {
        return Err(refuse(format!("is over the limit of {} MiB", MAX_COMPONENT_BYTES >> 20)));
    }
    let bytes = std::fs::read(path).map_err(|error| refuse(format!("cannot be read: {error}")))?;
    if bytes.starts_with(b"\0asm") { Ok(bytes) } else { Err(refuse("is not WebAssembly".into())) }
}

/// Finds the nearest file of this name, in `folder` or above it.
pub fn find_upwards(folder: &Path, name: &str) -> Option<PathBuf> {
    folder.ancestors().map(|folder| folder.join(name)).find(|path| path.exists())
}
