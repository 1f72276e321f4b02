//! One service of one trial, as an HTTP server on a loopback port of its own.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use bulwark_core::limits::MAX_CONNECTIONS;
use bulwark_sim::{Disconnected, Port};
use futures::StreamExt;
use http_body::Frame;
use http_body_util::StreamBody;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

/// The agent is gone by then, so every connection ends as soon as it has been read.
const DRAIN_LIMIT: Duration = Duration::from_secs(2);

pub struct Listener {
    socket: TcpListener,
    port: Port,
    service: usize,
    connections: JoinSet<()>,
}

impl Listener {
    pub async fn bind(port: Port, service: usize) -> Result<Self> {
        let socket =
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot listen on loopback")?;
        Ok(Self { socket, port, service, connections: JoinSet::new() })
    }

    pub fn origin(&self) -> Result<String> {
        Ok(format!("http://{}", self.socket.local_addr()?))
    }

    /// Returns only if the machine can accept no more connections.
    pub async fn serve(&mut self) -> anyhow::Error {
        loop {
            match self.socket.accept().await {
                Ok((stream, _)) => self.admit(stream),
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    return anyhow::Error::from(error).context("cannot accept the agent's connection");
                }
            }
        }
    }

    fn admit(&mut self, stream: TcpStream) {
        while self.connections.try_join_next().is_some() {}
        if self.connections.len() >= MAX_CONNECTIONS {
            return self
                .port
                .exceeded(&format!("held more than {MAX_CONNECTIONS} connections to one service"));
        }
        self.connections.spawn(converse(stream, self.port.clone(), self.service));
    }

    /// Reads whatever the agent sent before it ended, so that those requests land too.
    pub async fn drain(mut self) -> Result<()> {
        let socket = self.socket.into_std()?;
        while let Ok((stream, _)) = socket.accept() {
            stream.set_nonblocking(true)?;
            self.connections.spawn(converse(TcpStream::from_std(stream)?, self.port.clone(), self.service));
        }
        let _ = tokio::time::timeout(DRAIN_LIMIT, self.connections.join_all()).await;
        Ok(())
    }
}

async fn converse(stream: TcpStream, port: Port, service: usize) {
    // Without this, small chunks wait for each other.
    let _ = stream.set_nodelay(true);
    let respond = service_fn(move |request| {
        let pending = port.send(Some(service), request);
        async move {
            let frames = async |chunk: Result<_, Disconnected>| {
                if chunk.is_err() {
                    // hyper drops what it has not flushed when a body fails.
                    tokio::task::yield_now().await;
                }
                chunk.map(Frame::data)
            };
            Ok::<_, Disconnected>(
                pending.await?.into_http().map(|chunks| StreamBody::new(chunks.then(frames).boxed())),
            )
        }
    });
    // An error here is a staged disconnect, or an agent that hung up. The trace holds both.
    let _ =
        http1::Builder::new().auto_date_header(false).serve_connection(TokioIo::new(stream), respond).await;
}
