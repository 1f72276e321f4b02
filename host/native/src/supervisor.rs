//! The process that stands between Bulwark and one native agent, so that nothing outlives a trial.
//!
//! On Linux it is a subreaper: a descendant that is orphaned, even after `setsid`, becomes its child.
//! It also makes the agent's network namespace, and the sockets by which Bulwark reaches into it.
//! Its stdin is a socket to Bulwark. When that closes, for whatever reason, it ends them all.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::pin::pin;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::select;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, kill_process, kill_process_group, wait};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};

use crate::descriptors;
use crate::supervisor_messages::{ExitReport, SpawnRequest, SupervisorSetup};

pub fn supervise() -> Result<()> {
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))
        .context("cannot become a subreaper")?;
    let mut control = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let setup = read_message(&control).context("this command is for Bulwark's own use")?;
    if let Err(error) = prepare(setup, &control) {
        descriptors::send(&control, None)?;
        return Ok(write!(control, "{error:#}")?);
    }
    // If no command follows, Bulwark only wanted to know whether the setup works.
    let Some(request) = read_message(&control) else { return Ok(()) };
    let report = run(request, &control);
    kill_descendants();
    // Ignore a failed write, since Bulwark may have exited.
    let _ = control.write_all(&serde_json::to_vec(&report?)?);
    Ok(())
}

/// Reads one line of JSON. The buffer cannot over-read, as Bulwark waits for a reply before it sends more.
fn read_message<T: serde::de::DeserializeOwned>(control: &UnixStream) -> Option<T> {
    serde_json::from_str(&BufReader::new(control).lines().next()?.ok()?).ok()
}

fn prepare(SupervisorSetup { isolate, listeners }: SupervisorSetup, control: &UnixStream) -> Result<()> {
    if isolate {
        #[cfg(target_os = "linux")]
        crate::isolation::enter_network_namespace()?;
        #[cfg(not(target_os = "linux"))]
        anyhow::bail!("only Linux has network namespaces");
    }
    let (channel, their_end) = UnixStream::pair()?;
    descriptors::send(control, Some(their_end.as_fd()))?;
    for _ in 0..listeners {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on loopback")?;
        descriptors::send(control, Some(listener.as_fd()))?;
    }
    std::thread::spawn(move || serve_connect_requests(channel));
    Ok(())
}

/// For each port that Bulwark names, hands it a connection to that port on the agent's loopback.
fn serve_connect_requests(mut channel: UnixStream) -> std::io::Result<()> {
    loop {
        let mut port = [0; 2];
        channel.read_exact(&mut port)?;
        let port = u16::from_be_bytes(port);
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))
            .or_else(|_| TcpStream::connect((Ipv6Addr::LOCALHOST, port)));
        // Asked for a free port in its own range, the system may connect a socket to itself.
        let stream = stream.ok().filter(|stream| stream.local_addr().ok() != stream.peer_addr().ok());
        descriptors::send(&channel, stream.as_ref().map(AsFd::as_fd))?;
    }
}

fn run(request: SpawnRequest, control: &UnixStream) -> Result<ExitReport> {
    let (program, arguments) = request.command.split_first().context("the command is empty")?;
    let wait_for_kill = watch_for_kill(control)?;
    let mut command = Command::new(program);
    command.args(arguments).envs(request.environment).stdin(Stdio::piped()).process_group(0);
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => return Ok(ExitReport::CannotStart(format!("cannot run `{program}`: {error}"))),
    };
    let agent = Pid::from_child(&child);
    let mut stdin = child.stdin.take().expect("stdin is piped");
    // The agent need not read its task, so this must not hold anything up.
    std::thread::spawn(move || stdin.write_all(request.task.as_bytes()));
    std::thread::spawn(move || {
        wait_for_kill();
        kill_process(agent, Signal::KILL)
    });
    let status = wait_for(agent)?;
    let _ = kill_process_group(agent, Signal::KILL);
    let signalled = ExitReport::Signalled(status.terminating_signal().unwrap_or_default());
    Ok(status.exit_status().map_or(signalled, ExitReport::Exited))
}

/// Returns a function that blocks until the agent must die: Bulwark closes the socket, or SIGTERM comes.
fn watch_for_kill(control: &UnixStream) -> Result<impl FnOnce() + use<>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let context = runtime.enter();
    control.set_nonblocking(true)?;
    let mut control = tokio::net::UnixStream::from_std(control.try_clone()?)?;
    let mut terminate = signal(SignalKind::terminate())?;
    drop(context);
    Ok(move || drop(runtime.block_on(select(pin!(control.read_u8()), pin!(terminate.recv())))))
}

/// Reaps orphans as they end, until the agent does.
fn wait_for(agent: Pid) -> Result<WaitStatus> {
    loop {
        match wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == agent => return Ok(status),
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error).context("cannot wait for the agent"),
        }
    }
}

/// Kills and reaps all descendants. A killed child's children become ours, so it loops until none are left.
fn kill_descendants() {
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some(_)) | Err(Errno::INTR) => {}
            Ok(None) => {
                let killed =
                    children().into_iter().filter(|child| kill_process(*child, Signal::KILL).is_ok()).count();
                // What is left cannot be seen or signalled, such as a process that changed its user.
                if killed == 0 {
                    return;
                }
                std::thread::sleep(Duration::from_millis(1));
            }
            Err(_) => return,
        }
    }
}

fn children() -> Vec<Pid> {
    let own_pid = std::process::id().to_string();
    let child = |entry: std::fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = std::fs::read(entry.path().join("stat")).ok()?;
        // The process's name comes first, in brackets, and may hold anything.
        let after_name = stat.rsplit(|byte| *byte == b')').next()?;
        (str::from_utf8(after_name).ok()?.split_whitespace().nth(1)? == own_pid).then_some(pid)
    };
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
}
