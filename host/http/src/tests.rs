//! Tests of the proxy and its certificate authority, over loopback listeners.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use anyhow::Result;
use bulwark_common::InputError;
use futures::FutureExt;
use http::{Request, StatusCode, Uri};
use hyper::body::Incoming;
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::trust::{crypto_provider, trusted_roots};
use crate::{CertificateAuthority, Proxy, ProxyHandler, ResponseFuture, empty_response, text_response};

const SERVICE: usize = 3;

/// Answers `ok`, and notes all that the proxy tells it.
#[derive(Default)]
struct Notes(Mutex<Vec<String>>);

impl ProxyHandler for Notes {
    const MAX_CONNECTIONS: usize = 2;

    fn refuse_tunnel(&self, origin: &Uri) -> Option<ResponseFuture> {
        (origin != "https://pay.invalid/").then(|| empty_response(StatusCode::FORBIDDEN))
    }

    fn answer(self: &Arc<Self>, service: Option<usize>, request: Request<Incoming>) -> ResponseFuture {
        let hop = if request.headers().contains_key("proxy-connection") { " with a hop header" } else { "" };
        self.0.lock().push(format!("{service:?} {}{hop}", request.uri()));
        futures::future::ok(text_response(200, "ok".into())).boxed()
    }

    fn exceeded(&self, what: &str) {
        self.0.lock().push(what.into());
    }

    fn fail(&self, error: anyhow::Error) {
        let error = error.downcast::<InputError>().unwrap();
        self.0.lock().push(format!("{}; {}", error.message, error.hint.as_deref().unwrap()));
    }
}

/// What a test's agent is told.
struct Agent {
    proxy: SocketAddr,
    service: SocketAddr,
    ca: Arc<CertificateAuthority>,
}

/// Runs `act` behind a proxy. Returns the handler's notes, and the result of closing the proxy.
async fn behind_proxy(act: impl AsyncFnOnce(&Agent)) -> (Vec<String>, Result<()>) {
    let sockets = [None, Some(SERVICE)].map(|service| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        crate::ServiceListener::new(listener, service).unwrap()
    });
    let [proxy, service] = sockets.each_ref().map(|listener| listener.socket.local_addr().unwrap());
    let agent = Agent { proxy, service, ca: Arc::new(CertificateAuthority::new().unwrap()) };
    let notes = Arc::new(Notes::default());
    let mut proxy = Proxy::open(&notes, &sockets, &agent.ca).unwrap();
    proxy.serve_during(act(&agent).map(Ok)).await.unwrap();
    proxy.drain().await.unwrap();
    let closed = proxy.close().await;
    (notes.0.lock().clone(), closed)
}

async fn connect(address: SocketAddr) -> TcpStream {
    TcpStream::connect(address).await.unwrap()
}

/// Sends a GET with these extra header lines, and returns the whole response.
async fn get(mut stream: impl AsyncRead + AsyncWrite + Unpin, target: &str, headers: &str) -> String {
    let request = format!("GET {target} HTTP/1.1\r\n{headers}connection: close\r\n\r\n");
    stream.write_all(request.as_bytes()).await.unwrap();
    stream.flush().await.unwrap();
    let mut response = Vec::new();
    // A TLS stream reports an error if it is closed without notice.
    let _ = stream.read_to_end(&mut response).await;
    String::from_utf8(response).unwrap()
}

impl Agent {
    /// Asks for a tunnel. Returns the connection and the status.
    async fn tunnel(&self, to: &str) -> (TcpStream, u16) {
        let (mut stream, mut head) = (connect(self.proxy).await, String::new());
        stream.write_all(format!("CONNECT {to} HTTP/1.1\r\n\r\n").as_bytes()).await.unwrap();
        while !head.ends_with("\r\n\r\n") {
            head.push(stream.read_u8().await.unwrap().into());
        }
        (stream, head[9..12].parse().unwrap())
    }

    async fn tls(
        &self,
        trusted: &CertificateAuthority,
        protocol: &str,
    ) -> std::io::Result<TlsStream<TcpStream>> {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(trusted.pem().as_bytes()).unwrap()).unwrap();
        let builder =
            ClientConfig::builder_with_provider(crypto_provider()).with_safe_default_protocol_versions();
        let mut config = builder.unwrap().with_root_certificates(roots).with_no_client_auth();
        config.alpn_protocols = vec![protocol.into()];
        let (stream, _) = self.tunnel("pay.invalid:443").await;
        TlsConnector::from(Arc::new(config)).connect("pay.invalid".try_into().unwrap(), stream).await
    }
}

#[tokio::test]
async fn a_request_reaches_the_handler_with_its_absolute_url() {
    let (notes, closed) = behind_proxy(async |agent| {
        let hop = "proxy-connection: keep-alive\r\n";
        let response = get(connect(agent.proxy).await, "http://pay.invalid:80/a?b", hop).await;
        assert!(response.starts_with("HTTP/1.1 200 OK") && response.ends_with("\r\n\r\nok"), "{response}");
        assert!(!response.contains("date:"), "{response}");
        get(connect(agent.proxy).await, "/mcp", "host: tools.invalid:81\r\n").await;
    })
    .await;
    assert_eq!(notes, ["None http://pay.invalid/a?b", "None http://tools.invalid:81/mcp"]);
    closed.unwrap();
}

#[tokio::test]
async fn a_request_that_names_no_host_is_refused() {
    let act = async |agent: &Agent| {
        assert!(get(connect(agent.proxy).await, "/a", "").await.starts_with("HTTP/1.1 400"));
    };
    assert!(behind_proxy(act).await.0.is_empty());
}

#[tokio::test]
async fn a_services_own_port_is_known_directly_and_through_a_tunnel() {
    let mut own = String::new();
    let (notes, _) = behind_proxy(async |agent| {
        own = agent.service.to_string();
        get(connect(agent.service).await, "/a", "").await;
        get(agent.tunnel(&own).await.0, "/b", "").await;
    })
    .await;
    assert_eq!(notes, ["Some(3) /a".to_owned(), format!("Some(3) http://{own}/b")]);
}

#[tokio::test]
async fn the_handler_may_refuse_a_tunnel() {
    let act = async |agent: &Agent| assert_eq!(agent.tunnel("other.invalid:443").await.1, 403);
    behind_proxy(act).await.1.unwrap();
}

#[tokio::test]
async fn an_agent_that_trusts_the_authority_is_read_through_tls() {
    let (notes, closed) = behind_proxy(async |agent| {
        // An unused tunnel is no error, once the agent has accepted the host's certificate.
        drop(agent.tls(&agent.ca, "http/1.1").await.unwrap());
        assert!(get(agent.tls(&agent.ca, "http/1.1").await.unwrap(), "/a", "").await.ends_with("ok"));
    })
    .await;
    assert_eq!(notes, ["None https://pay.invalid/a"]);
    closed.unwrap();
}

#[tokio::test]
async fn hanging_up_on_the_certificate_is_an_error() {
    let act = async |agent: &Agent| drop(agent.tls(&agent.ca, "http/1.1").await.unwrap());
    assert_eq!(
        behind_proxy(act).await.1.unwrap_err().to_string(),
        "the agent's TLS handshake with pay.invalid failed: it hung up on Bulwark's certificate"
    );
}

#[tokio::test]
async fn a_failed_handshake_gets_the_hint_for_its_cause() {
    let other = CertificateAuthority::new().unwrap();
    let (notes, _) = behind_proxy(async |agent| assert!(agent.tls(&other, "http/1.1").await.is_err())).await;
    assert!(notes[0].starts_with("the agent's TLS handshake with pay.invalid failed: "), "{notes:?}");
    assert!(notes[0].contains("have it trust the file in BULWARK_CA_FILE"), "{notes:?}");
    let (notes, _) = behind_proxy(async |agent| assert!(agent.tls(&agent.ca, "h2").await.is_err())).await;
    assert!(notes[0].ends_with("use the client's HTTP transport"), "{notes:?}");
}

#[tokio::test]
async fn a_connection_over_the_limit_is_dropped_and_reported() {
    let (notes, _) = behind_proxy(async |agent| {
        let _held = [connect(agent.service).await, connect(agent.service).await];
        assert!(connect(agent.service).await.read_u8().await.is_err());
    })
    .await;
    assert_eq!(notes, ["held more than 2 connections to one service"]);
}

#[test]
fn the_bundle_is_the_authority_and_then_the_systems_roots() {
    let ca = CertificateAuthority::new().unwrap();
    let bundle = ca.pem_with_system_roots();
    let roots = bundle.strip_prefix(&ca.pem()).unwrap();
    assert!(!roots.contains('\r') && !roots.contains("\n\n"));
    assert_eq!(Vec::from_iter(CertificateDer::pem_slice_iter(roots.as_bytes()).flatten()), trusted_roots());
    assert_ne!(ca.pem(), CertificateAuthority::new().unwrap().pem());
}
