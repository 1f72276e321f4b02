//! Opens a connection to a real service: directly, or through the proxy that Bulwark's own environment names.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::BoxFuture;
use http::Uri;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tower_service::Service;

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

const CONNECT_LIMIT: Duration = Duration::from_secs(20);
/// The TCP keepalive period. A call may have no timeout, so the system must notice a vanished peer.
const KEEPALIVE: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Connector {
    /// Reaches the service or the proxy. The TLS is only for a proxy whose own URL is `https`.
    first_hop: HttpsConnector<HttpConnector>,
    tcp: HttpConnector,
    proxies: Arc<Matcher>,
}

/// A connection that is ready for a service's own TLS, if it has any.
pub struct UpstreamConnection {
    inner: MaybeHttpsStream<TokioIo<TcpStream>>,
    /// Whether requests go to an HTTP proxy, which needs their absolute URLs.
    is_proxied: bool,
}

impl Connector {
    pub fn with_tls(proxies: Arc<Matcher>, tls: ClientConfig) -> HttpsConnector<Self> {
        let (mut tcp, tls) = (HttpConnector::new(), Arc::new(tls));
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_LIMIT));
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_keepalive_interval(Some(KEEPALIVE));
        (Self { first_hop: (tcp.clone(), tls.clone()).into(), tcp, proxies }, tls).into()
    }

    async fn connect(mut self, service: Uri) -> Result<UpstreamConnection, BoxError> {
        let Some(proxy) = self.proxies.intercept(&service) else {
            return Ok(UpstreamConnection { inner: self.tcp.call(service).await?.into(), is_proxied: false });
        };
        if service.scheme_str() != Some("https") {
            let inner = self.first_hop.call(proxy.uri().clone()).await?;
            return Ok(UpstreamConnection { inner, is_proxied: true });
        }
        let mut tunnel = Tunnel::new(proxy.uri().clone(), self.first_hop);
        if let Some(credentials) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(credentials.clone());
        }
        let inner = tokio::time::timeout(CONNECT_LIMIT, tunnel.call(service)).await??;
        Ok(UpstreamConnection { inner, is_proxied: false })
    }
}

impl Service<Uri> for Connector {
    type Response = UpstreamConnection;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<UpstreamConnection, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, service: Uri) -> Self::Future {
        Box::pin(self.clone().connect(service))
    }
}

impl Connection for UpstreamConnection {
    fn connected(&self) -> Connected {
        Connected::new().proxy(self.is_proxied)
    }
}

type Polled<T> = Poll<std::io::Result<T>>;

impl Read for UpstreamConnection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: ReadBufCursor<'_>) -> Polled<()> {
        Pin::new(&mut self.inner).poll_read(cx, buffer)
    }
}

impl Write for UpstreamConnection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Polled<usize> {
        Pin::new(&mut self.inner).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<()> {
        Pin::new(&mut self.inner).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<()> {
        Pin::new(&mut self.inner).poll_shutdown(cx)
    }
}
