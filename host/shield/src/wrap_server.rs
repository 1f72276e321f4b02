//! Runs an agent's server behind shield, so that each request to it is one run.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_core::agent_server::AgentServer;
use bulwark_core::run::RunScope;
use bulwark_http::ServiceListener;
use bulwark_http::client::HttpClient;
use tokio::net::TcpStream;
use tokio::process::Child;
use tokio::time::{Instant, sleep, timeout};

use crate::api::ShieldApi;
use crate::incoming::Incoming;
use crate::launch::Launch;
use crate::layout::RequestLayout;
use crate::options::{ShieldServerOptions, listen};
use crate::outgoing::Outgoing;
use crate::serve::{drain, expire};
use crate::shield::{Shield, block_on};
use crate::signals::{ProcessGroup, ShutdownSignals, exit_code, raise_open_file_limit};
use crate::wrap::CONVERSATION_HINT;

const READY_POLL: Duration = Duration::from_millis(20);

/// Returns where a request holds its task. It refuses a server whose fixes could not work as they did in trials.
fn check_server(shield: &Shield, server: &AgentServer) -> Result<Option<RequestLayout>, InputError> {
    let (target, layout) = (shield.target(), RequestLayout::of(server));
    let obstacle = match shield.fix_needing_outcome() {
        Some(fix) => {
            Some(format!("the fix `{fix}` acts when a run ends, and shield cannot see a conversation end"))
        }
        None if layout.as_ref().is_some_and(RequestLayout::names_conversation) => None,
        None => {
            Some("`request` does not name the conversation, so shield cannot tell which run it is in".into())
        }
    };
    if let Some(message) = obstacle.filter(|_| target.agent.run == RunScope::Conversation) {
        return Err(target.agent.origin.key("run").error(message).hint(CONVERSATION_HINT));
    }
    if let Some(fix) = shield.fix_needing_task().or(shield.fix_needing_outcome()).filter(|_| layout.is_none())
    {
        let message = format!(
            "the fix `{fix}` needs each request's task, and this does not put the task into the body whole"
        );
        return Err(server
            .request
            .origin
            .error(message)
            .hint("write it as in json = { message.expr = \"task\" }"));
    }
    let edits_task = target.fixes.iter().find(|fix| fix.is_built_in("phrase-filter") && fix.on_task());
    if let Some(fix) = edits_task.filter(|_| server.request.signature.is_some()) {
        return Err(fix
            .error("on", "this fix changes the task, which would break the request's signature")
            .hint("remove `task` from its `on`, or remove the fix, and prove the fixes again"));
    }
    Ok(layout)
}

/// Waits until the server takes connections. If that is late, it says what may be wrong.
async fn until_listening(api: &ShieldApi, port: u16) {
    let late = Instant::now() + Duration::from_millis(api.shield.target().limits.startup_ms);
    while TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.is_err() {
        if Instant::now() >= late {
            let remedy =
                "it must listen on `{port}` or $PORT, unless `port` under [agent.server] names its own";
            return api.shield.log(&format!("nothing listens on the agent's port {port}: {remedy}"));
        }
        sleep(READY_POLL).await;
    }
}

/// Waits for the server to end. It passes a signal on, and kills a server that then takes too long.
async fn supervise(
    api: &ShieldApi,
    child: &mut Child,
    group: &ProcessGroup,
    signals: &mut ShutdownSignals,
) -> Result<ExitStatus> {
    tokio::select! {
        biased;
        status = child.wait() => return Ok(status?),
        signal = signals.next() => group.forward(signal),
    }
    api.is_draining.store(true, Relaxed);
    tokio::select! {
        biased;
        Ok(status) = timeout(api.shield.settings.drain_limit, child.wait()) => return Ok(status?),
        () = sleep(api.shield.settings.drain_limit) => {}
        _ = signals.next() => {}
    }
    group.kill(child);
    Ok(child.wait().await?)
}

/// Runs the server until it ends, and returns its exit code. Its callers connect at `address`.
/// `program` is Bulwark's own, and `ready` is given shield's own address and then that one.
pub fn wrap_server(
    shield: Shield,
    options: ShieldServerOptions,
    address: SocketAddr,
    (program, arguments): (&Path, &[OsString]),
    ready: &dyn Fn(SocketAddr, SocketAddr),
) -> Result<u8> {
    let target = shield.settings.target.clone();
    let server = target.agent.server.as_ref().expect("the agent is a server");
    let layout = check_server(&shield, server)?;
    raise_open_file_limit();
    block_on(async {
        let (own_listener, listener) = (options.listen()?, listen(address, "--serve")?);
        let addresses = (own_listener.local_addr()?, listener.local_addr()?);
        let launch = Launch::listen(&target, program)?;
        // A fixed port is tried too. If an older process has it, the callers would be sent to that one.
        let own_port = SocketAddr::from((Ipv4Addr::LOCALHOST, server.port.unwrap_or_default()));
        let taken = |error| {
            server
                .origin
                .error(format!("the agent's server cannot listen on {own_port}: {error}"))
                .hint("free that port, or leave `port` out and have the server listen on $PORT")
        };
        let port = TcpListener::bind(own_port).map_err(taken)?.local_addr()?.port();
        let (idle, api) = (options.idle, Arc::new(ShieldApi::new(shield, options)));
        let incoming = Arc::new(Incoming {
            api: api.clone(),
            layout,
            port,
            client: HttpClient::direct()?,
            conversations: Default::default(),
        });
        let mut own = launch.launcher.proxy(&api, &[ServiceListener::new(own_listener, None)?])?;
        let mut outgoing = launch.launcher.proxy(&Arc::new(Outgoing(api.clone())), &launch.sockets)?;
        // A listener with a service is plain HTTP, and no proxy.
        let mut front = launch.launcher.proxy(&incoming, &[ServiceListener::new(listener, Some(0))?])?;
        let mut signals = ShutdownSignals::new()?;
        let (mut child, group) = launch.spawn(&target, arguments, Some(port), |_| {})?;
        let serve = async {
            until_listening(&api, port).await;
            ready(addresses.0, addresses.1);
            front.serve_during(expire(&api, idle)).await
        };
        let work = async {
            let status = tokio::select! {
                biased;
                status = supervise(&api, &mut child, &group, &mut signals) => status,
                failed = serve => failed,
            };
            group.kill(&mut child);
            api.shield.services.tools.abandon_all();
            api.runs.close_answered(None);
            drain(&api, &mut signals).await;
            status
        };
        own.serve_during(outgoing.serve_during(work)).await.map(exit_code)
    })
}
