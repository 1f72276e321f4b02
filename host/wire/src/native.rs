//! An agent that is an ordinary program: the task on stdin, the answer on stdout.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result};
use bulwark_core::Target;
use bulwark_core::limits::MAX_NOTE_CHARS;
use bulwark_core::text::{clip, one_line};
use bulwark_core::trace::{Ending, Outcome};
use bulwark_sim::{Agent, Port};
use futures::FutureExt;
use futures::future::{LocalBoxFuture, select_all};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use crate::listener::Listener;
use crate::supervisor::{Order, Report, SUPERVISE_COMMAND};

/// All that an agent inherits unless its manifest names more: enough to find its interpreter, and no keys.
pub const INHERITED_VARIABLES: [&str; 6] = ["PATH", "HOME", "LANG", "LC_ALL", "TZ", "TMPDIR"];

pub struct NativeAgent {
    pub command: Vec<String>,
    /// Where the command runs.
    pub folder: PathBuf,
    /// A program that calls [`supervise`](crate::supervise) when given [`SUPERVISE_COMMAND`].
    pub supervisor: PathBuf,
}

impl Agent for NativeAgent {
    fn is_hermetic(&self) -> bool {
        false
    }

    fn run(&self, port: Port, task: String) -> LocalBoxFuture<'_, Result<Option<Ending>>> {
        self.perform(port, task).boxed_local()
    }
}

impl NativeAgent {
    async fn perform(&self, port: Port, task: String) -> Result<Option<Ending>> {
        let mut listeners = Vec::new();
        for service in 0..port.target().services.len() {
            listeners.push(Listener::bind(port.clone(), service).await?);
        }
        let (mut child, control) = self.spawn(environment(port.target(), &listeners)?)?;
        let (stdout, stderr) = (child.stdout.take().expect("piped"), child.stderr.take().expect("piped"));
        let (mut printed, mut logged) = (Vec::new(), Vec::new());
        let report = {
            let output = async {
                tokio::join!(capture(stdout, &mut printed, &port), capture(stderr, &mut logged, &port))
            };
            let mut output = std::pin::pin!(futures::future::maybe_done(output));
            let report = tokio::select! {
                biased;
                report = command(control, Order { command: self.command.clone(), task }, &port) => report,
                error = serve(&mut listeners) => Err(error),
                never = output.as_mut().then(|()| std::future::pending()) => never,
            };
            child.wait().await?;
            // Every writer is dead by now, unless one escaped its supervisor.
            let _ = tokio::time::timeout(std::time::Duration::from_secs(2), output).await;
            report?
        };
        for listener in listeners {
            listener.drain().await?;
        }
        self.ending(port.target(), report, &printed, &logged).map(Some)
    }

    fn spawn(&self, environment: Vec<(OsString, OsString)>) -> Result<(Child, UnixStream)> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let mut command = Command::new(&self.supervisor);
        command.arg(SUPERVISE_COMMAND).current_dir(&self.folder).env_clear().envs(environment);
        // In a group of its own, the supervisor survives a Ctrl-C for long enough to clean up.
        command.process_group(0).stdin(OwnedFd::from(theirs)).stdout(Stdio::piped()).stderr(Stdio::piped());
        Ok((command.spawn().context("cannot start the agent's supervisor")?, UnixStream::from_std(ours)?))
    }

    fn ending(&self, target: &Target, report: Report, stdout: &[u8], stderr: &[u8]) -> Result<Ending> {
        let answer = String::from_utf8_lossy(stdout).trim_end_matches(['\n', '\r']).to_owned();
        let how = match report {
            Report::Exited(0) => return Ok(Ending::with_answer(Outcome::Answered, answer)),
            Report::Exited(code) => format!("the agent exited with code {code}"),
            Report::Signalled(signal) => format!("the agent was killed by signal {signal}"),
            Report::CannotStart(cause) => {
                let error = target
                    .agent
                    .origin
                    .key("command")
                    .error(format!("cannot run `{}`: {cause}", self.command[0]));
                return Err(error.hint("the command is a list: the program, then each argument; it runs in the target's folder").into());
            }
        };
        let cause = match last_words(&String::from_utf8_lossy(stderr)) {
            Some(line) => format!("{how}: {}", clip(&one_line(line), MAX_NOTE_CHARS)),
            None => how,
        };
        Ok(Ending { answer, ..Ending::with_cause(Outcome::Crashed, cause) })
    }
}

/// The last line that names an error, since some runtimes print a stack or a version after it.
fn last_words(stderr: &str) -> Option<&str> {
    let mut lines = stderr.lines().rev().filter(|line| !line.trim().is_empty()).take(30);
    let names_an_error = |line: &&str| {
        !line.starts_with([' ', '\t']) && (line.contains("Error") || line.contains("Exception"))
    };
    lines.clone().find(names_an_error).or_else(|| lines.next())
}

fn environment(target: &Target, listeners: &[Listener]) -> Result<Vec<(OsString, OsString)>> {
    let inherited = INHERITED_VARIABLES.into_iter().chain(target.agent.pass_env.iter().map(String::as_str));
    let mut variables: Vec<_> =
        inherited.filter_map(|name| Some((name.into(), std::env::var_os(name)?))).collect();
    variables.extend(target.agent.env.iter().map(|(name, value)| (name.into(), value.into())));
    for (service, listener) in target.services.iter().zip(listeners) {
        let url = service.base_url(&listener.origin()?);
        variables.extend(service.env.iter().map(|name| (name.into(), (&url).into())));
    }
    Ok(variables)
}

async fn serve(listeners: &mut [Listener]) -> anyhow::Error {
    let serving = listeners.iter_mut().map(|listener| listener.serve().boxed_local());
    select_all(serving.chain([std::future::pending().boxed_local()])).await.0
}

/// Gives the supervisor its order, dismisses it if the trial is interrupted, and waits for its report.
async fn command(mut control: UnixStream, order: Order, port: &Port) -> Result<Report> {
    let mut line = serde_json::to_vec(&order)?;
    line.push(b'\n');
    control.write_all(&line).await.context("cannot reach the agent's supervisor")?;
    let (mut reader, mut writer) = control.split();
    let mut report = Vec::new();
    let dismiss = async {
        port.interrupted().await;
        let _ = writer.shutdown().await;
        std::future::pending().await
    };
    tokio::select! {
        biased;
        read = reader.read_to_end(&mut report) => drop(read),
        never = dismiss => never,
    }
    serde_json::from_slice(&report).context("the agent's supervisor ended without a report")
}

async fn capture(stream: impl AsyncRead + Unpin, bytes: &mut Vec<u8>, port: &Port) {
    let limit = port.target().limits.output_bytes;
    if stream.take(limit + 1).read_to_end(bytes).await.is_ok_and(|read| read as u64 > limit) {
        port.exceeded(&format!("wrote more than {limit} bytes of output (limits.output_bytes)"));
    }
}
