//! The listeners of one agent process: a proxy, and a port for each service that has an `env`.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use bulwark_common::http::{Chunks, Disconnected};
use bytes::Bytes;
use futures::future::{BoxFuture, select_all};
use futures::{FutureExt, StreamExt};
use http::uri::Authority as HostAndPort;
use http::{Method, Request, Response, StatusCode, Uri};
use http_body::Frame;
use http_body_util::StreamBody;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::authority::{CertificateAuthority, handshake_error};
use crate::handler::{ProxyHandler, ResponseFuture, empty_response};
use crate::relay::remove_headers;

/// How long to read leftover connections. It is short: the agent has exited, so they end once read.
const DRAIN_LIMIT: Duration = Duration::from_secs(2);
/// How long a server waits after `accept` fails, as it does when descriptors run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const TLS_HANDSHAKE: u8 = 0x16;

/// A listener with the index of its service, or with `None` for the proxy port.
pub type ServiceListener = (std::net::TcpListener, Option<usize>);
type Frames = UnsyncBoxBody<Bytes, Disconnected>;

pub struct Proxy<S> {
    listeners: Vec<(TcpListener, Option<usize>, JoinSet<()>)>,
    router: Arc<ProxyRouter<S>>,
}

struct ProxyRouter<S> {
    handler: S,
    authority: Arc<CertificateAuthority>,
    /// Each service's own port, which a client may ask the proxy for.
    own_ports: Vec<(u16, usize)>,
    /// Hosts whose tunnel the agent closed without a request, as some clients do on a certificate that they refuse.
    abandoned: Mutex<BTreeSet<String>>,
    agent_is_gone: watch::Sender<bool>,
}

impl<S: ProxyHandler> Proxy<S> {
    pub fn open(
        handler: &S,
        sockets: &[ServiceListener],
        authority: &Arc<CertificateAuthority>,
    ) -> Result<Self> {
        let (mut listeners, mut own_ports) = (Vec::new(), Vec::new());
        for (socket, service) in sockets {
            own_ports.extend(service.zip(socket.local_addr().ok()).map(|(index, at)| (at.port(), index)));
            listeners.push((TcpListener::from_std(socket.try_clone()?)?, *service, JoinSet::new()));
        }
        let router = ProxyRouter {
            handler: handler.clone(),
            authority: authority.clone(),
            own_ports,
            abandoned: Mutex::default(),
            agent_is_gone: watch::Sender::new(false),
        };
        Ok(Self { listeners, router: Arc::new(router) })
    }

    /// Serves the agent's connections for as long as `work` takes.
    pub async fn serve_during<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let router = &self.router;
        let accepting = self.listeners.iter_mut().map(|(listener, service, connections)| {
            let accept = async move {
                loop {
                    match listener.accept().await {
                        Ok((stream, _)) => router.spawn_connection(stream, *service, connections),
                        Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                        Err(error) if S::IS_SERVER => {
                            router
                                .handler
                                .fail(anyhow::Error::from(error).context("cannot accept a connection"));
                            tokio::time::sleep(ACCEPT_PAUSE).await;
                        }
                        Err(error) => {
                            return anyhow::Error::from(error)
                                .context("cannot accept the agent's connection");
                        }
                    }
                }
            };
            accept.boxed_local()
        });
        tokio::select! {
            biased;
            done = work => done,
            (error, ..) = select_all(accepting) => Err(error),
        }
    }

    /// Reads whatever the agent sent before it ended, so that those requests are delivered too.
    pub async fn drain(&mut self) -> Result<()> {
        self.router.agent_is_gone.send_replace(true);
        for (listener, service, mut connections) in self.listeners.drain(..) {
            let listener = listener.into_std()?;
            while let Ok((stream, _)) = listener.accept() {
                stream.set_nonblocking(true)?;
                self.router.spawn_connection(TcpStream::from_std(stream)?, service, &mut connections);
            }
            let _ = tokio::time::timeout(DRAIN_LIMIT, connections.join_all()).await;
        }
        Ok(())
    }

    /// Closes every connection. It is an error if the agent never got through to a host that it tried.
    pub async fn close(mut self) -> Result<()> {
        for (.., connections) in &mut self.listeners {
            connections.shutdown().await;
        }
        let abandoned = self.router.abandoned.lock().expect("no holder panics");
        match abandoned.iter().find(|host| !self.router.authority.was_accepted(host)) {
            Some(host) => Err(handshake_error(host, "it hung up on Bulwark's certificate").into()),
            None => Ok(()),
        }
    }
}

/// Builds an absolute URI, leaving out the port if it is the scheme's default.
fn absolute_uri(scheme: &str, at: &HostAndPort, path: &Uri) -> Option<Uri> {
    let is_usual = at.port_u16() == Some(if scheme == "https" { 443 } else { 80 });
    let path = path.path_and_query().map_or("/", |path| path.as_str());
    format!("{scheme}://{}{path}", if is_usual { at.host() } else { at.as_str() }).parse().ok()
}

impl<S: ProxyHandler> ProxyRouter<S> {
    fn spawn_connection(
        self: &Arc<Self>,
        stream: TcpStream,
        service: Option<usize>,
        connections: &mut JoinSet<()>,
    ) {
        while connections.try_join_next().is_some() {}
        if connections.len() >= S::MAX_CONNECTIONS {
            return self
                .handler
                .exceeded(&format!("held more than {} connections to one service", S::MAX_CONNECTIONS));
        }
        // Turn off Nagle's algorithm, which would delay small chunks.
        let _ = stream.set_nodelay(true);
        let router = self.clone();
        connections.spawn(async move {
            match service {
                Some(_) => router.serve_http(stream, |request| router.handler.answer(service, request)).await,
                None => router.serve_proxy_port(stream).await,
            }
        });
    }

    fn own_service(&self, at: &HostAndPort) -> Option<usize> {
        let own =
            self.own_ports.iter().find(|(port, _)| at.host() == "127.0.0.1" && at.port_u16() == Some(*port));
        own.map(|(_, service)| *service)
    }

    fn forward(&self, scheme: &str, at: &HostAndPort, mut request: Request<Incoming>) -> ResponseFuture {
        let Some(uri) = absolute_uri(scheme, at, request.uri()) else {
            return empty_response(StatusCode::BAD_REQUEST);
        };
        *request.uri_mut() = uri;
        remove_headers(request.headers_mut(), |name| name == "proxy-connection");
        self.handler.answer(self.own_service(at), request)
    }

    async fn serve_proxy_port(self: &Arc<Self>, stream: TcpStream) {
        let tunnel = Mutex::new(None);
        let respond = |mut request: Request<Incoming>| {
            if S::IS_SERVER && request.uri().authority().is_none() {
                return self.handler.answer(None, request);
            }
            // Bulwark's own tool wrappers name the host in the header alone.
            let in_header = || request.headers().get(http::header::HOST)?.to_str().ok()?.parse().ok();
            let Some(at) = request.uri().authority().cloned().or_else(in_header) else {
                return empty_response(StatusCode::BAD_REQUEST);
            };
            if request.method() != Method::CONNECT {
                let scheme = request.uri().scheme_str().unwrap_or("http").to_owned();
                return self.forward(&scheme, &at, request);
            }
            let Some(origin) = absolute_uri("https", &at, &Uri::default()) else {
                return empty_response(StatusCode::FORBIDDEN);
            };
            if self.own_service(&at).is_none()
                && let Some(refusal) = self.handler.refuse_tunnel(&origin)
            {
                return refusal;
            }
            *tunnel.lock().expect("no holder panics") = Some((at, hyper::upgrade::on(&mut request)));
            empty_response(StatusCode::OK)
        };
        self.serve_http(stream, respond).await;
        if let Some((at, upgrade)) = tunnel.into_inner().expect("no holder panics")
            && let Ok(stream) = upgrade.await
        {
            self.tunnel(&at, BufReader::new(TokioIo::new(stream))).await;
        }
    }

    async fn tunnel(
        self: &Arc<Self>,
        at: &HostAndPort,
        mut stream: BufReader<impl AsyncRead + AsyncWrite + Send + Unpin + 'static>,
    ) {
        match stream.fill_buf().await {
            Ok([TLS_HANDSHAKE, ..]) => {}
            _ => return self.serve_http(stream, |request| self.forward("http", at, request)).await,
        }
        let (host, is_used) = (at.host(), AtomicBool::new(false));
        let acceptor = match self.authority.acceptor(host) {
            Ok(acceptor) => acceptor,
            Err(error) => return self.handler.fail(error),
        };
        match acceptor.accept(stream).await {
            Ok(stream) => {
                let respond = |request| {
                    is_used.store(true, Relaxed);
                    self.authority.note_accepted(host);
                    self.forward("https", at, request)
                };
                self.serve_http(stream, respond).await;
            }
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                return self.handler.fail(handshake_error(host, &error.to_string()).into());
            }
            Err(_) => {}
        }
        if !is_used.into_inner() && !self.handler.is_interrupted() {
            self.abandoned.lock().expect("no holder panics").insert(host.into());
        }
    }

    /// Awaits a result, but holds it back from an agent about to be killed, which could still act on it.
    async fn withhold_if_interrupted<T>(&self, result: impl Future<Output = T>) -> T {
        let result = result.await;
        if self.handler.is_interrupted() {
            let _ = self.agent_is_gone.subscribe().wait_for(|is_gone| *is_gone).await;
        }
        result
    }

    fn frames(self: Arc<Self>, chunks: Chunks) -> Frames {
        let next = |(router, mut chunks): (Arc<Self>, Chunks)| async move {
            let chunk = router.withhold_if_interrupted(chunks.next()).await?;
            if chunk.is_err() {
                // Yield so that hyper flushes. It drops unflushed bytes when a body fails.
                tokio::task::yield_now().await;
            }
            Some((chunk.map(Frame::data), (router, chunks)))
        };
        UnsyncBoxBody::new(StreamBody::new(futures::stream::unfold((self, chunks), next).fuse()))
    }

    async fn serve_http(
        self: &Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        respond: impl Fn(Request<Incoming>) -> ResponseFuture,
    ) {
        let service = service_fn(|request| -> BoxFuture<'static, Result<Response<Frames>, Disconnected>> {
            let (router, answer) = (self.clone(), respond(request));
            Box::pin(async move {
                Ok(router.withhold_if_interrupted(answer).await?.map(|chunks| router.frames(chunks)))
            })
        });
        let mut server = http1::Builder::new();
        // An error here is an injected disconnect, or an agent that hung up. The trace records both.
        let _ = server
            .auto_date_header(false)
            .preserve_header_case(true)
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades()
            .await;
    }
}
