//! Calls to real services.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use bulwark_core::http::{Head, Headers, Request};
use bulwark_core::limits::UPSTREAM_WAIT_MS;
use bulwark_core::tape::Heard;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::time::Instant;

use crate::authority::cryptography;

/// Below the 5 s after which common servers close an idle connection, which would break a request that is just leaving.
const IDLE_LIMIT: Duration = Duration::from_secs(4);
const CONNECT_LIMIT: Duration = Duration::from_secs(20);
/// Beside `SSL_CERT_FILE` and `SSL_CERT_DIR`, where an agent's own clients would have found more roots.
const EXTRA_ROOTS: [&str; 3] = ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"];
/// These are about one hop. With no `accept-encoding`, a body comes as it can be stored.
const NOT_FORWARDED: [&str; 5] = ["accept-encoding", "expect", "proxy-authorization", "te", "upgrade"];

/// It honours the proxy and CA variables of Bulwark's own environment, and follows no redirect.
#[derive(Clone)]
pub struct Upstream(reqwest::Client);

pub(crate) fn trusted_roots() -> Vec<CertificateDer<'static>> {
    let files =
        EXTRA_ROOTS.iter().filter_map(|name| CertificateDer::pem_file_iter(std::env::var_os(name)?).ok());
    let mut roots: Vec<_> =
        rustls_native_certs::load_native_certs().certs.into_iter().chain(files.flatten().flatten()).collect();
    roots.sort_by(|a, b| a[..].cmp(&b[..]));
    roots.dedup();
    roots
}

/// The innermost cause says the most, and holds no URL, whose query may hold a key.
pub(crate) fn cause(error: reqwest::Error) -> String {
    anyhow::Error::from(error.without_url()).root_cause().to_string()
}

/// Why a request got no whole answer.
#[derive(Debug)]
pub struct Silence {
    pub cause: String,
    /// False only if no connection was made.
    pub may_have_landed: bool,
}

impl<T: Into<String>> From<T> for Silence {
    fn from(cause: T) -> Self {
        Self { cause: cause.into(), may_have_landed: true }
    }
}

impl std::fmt::Display for Silence {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.cause)
    }
}

/// By `retry-after-ms`, or else `Retry-After` in seconds or as a date. A date is by the server's clock, if it gives that.
#[expect(clippy::disallowed_methods, reason = "outside services keep real time")]
pub fn asked_wait(headers: &Headers) -> Option<Duration> {
    let span = |name, seconds: f64| {
        Duration::try_from_secs_f64(headers.get(name)?.parse::<f64>().ok()? * seconds).ok()
    };
    let date = |name| httpdate::parse_http_date(headers.get(name)?).ok();
    let until = || {
        Some(
            date("retry-after")?
                .duration_since(date("date").unwrap_or_else(SystemTime::now))
                .unwrap_or_default(),
        )
    };
    span("retry-after-ms", 0.001).or_else(|| span("retry-after", 1.0)).or_else(until)
}

impl Upstream {
    /// A connection belongs to the runtime that made it, and each call may have its own. So it keeps none.
    pub fn new() -> Result<Self> {
        Self::keeping(0)
    }

    /// For plain HTTP on this machine, whatever proxy the environment names.
    pub fn direct() -> Result<Self> {
        Self::with(reqwest::Client::builder().no_proxy(), 0)
    }

    /// For use on one runtime, with up to this many idle connections to each host.
    pub(crate) fn keeping(connections: usize) -> Result<Self> {
        Self::with(reqwest::Client::builder(), connections)
    }

    fn with(client: reqwest::ClientBuilder, connections: usize) -> Result<Self> {
        let (roots, mut store) = (trusted_roots(), RootCertStore::empty());
        store.add_parsable_certificates(roots.iter().cloned());
        let builder =
            ClientConfig::builder_with_provider(cryptography()).with_safe_default_protocol_versions()?;
        let config = match WebPkiServerVerifier::builder_with_provider(store.into(), cryptography()).build() {
            Ok(usual) => {
                builder.dangerous().with_custom_certificate_verifier(Arc::new(Verifier { usual, roots }))
            }
            // With no roots at all, plain HTTP still works.
            Err(_) => builder.with_root_certificates(RootCertStore::empty()),
        };
        let client = client
            .tls_backend_preconfigured(config.with_no_client_auth())
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never())
            .pool_max_idle_per_host(connections)
            .pool_idle_timeout(IDLE_LIMIT)
            .connect_timeout(CONNECT_LIMIT)
            .read_timeout(Duration::from_millis(UPSTREAM_WAIT_MS));
        client.build().map(Self).context("cannot make an HTTP client")
    }

    /// `base` is what comes before the request's path.
    pub(crate) async fn send(
        &self,
        base: &str,
        request: &Request,
    ) -> Result<(Head, reqwest::Response), Silence> {
        let mut headers = request.headers.clone();
        headers.retain(|name| !NOT_FORWARDED.contains(&name));
        let method = request.method.parse().map_err(|_| "the method is not valid")?;
        let sent = self
            .0
            .request(method, format!("{base}{}", request.path))
            .headers(headers.to_map())
            .body(request.body.clone());
        let response = sent
            .send()
            .await
            .map_err(|error| Silence { may_have_landed: !error.is_connect(), cause: cause(error) })?;
        let headers =
            Headers::from_map(response.headers()).map_err(|flaw| format!("its response has {flaw}"))?;
        Ok((Head::new(response.status().as_u16(), headers.fields().into())?, response))
    }

    /// Blocks until the whole response is in, even on a thread that runs a trial.
    pub fn call(&self, base: &str, request: &Request, max_bytes: u64) -> Result<Heard, Silence> {
        self.call_within(Duration::MAX, base, request, max_bytes)
    }

    pub fn call_within(
        &self,
        limit: Duration,
        base: &str,
        request: &Request,
        max_bytes: u64,
    ) -> Result<Heard, Silence> {
        let call = async {
            let started = Instant::now();
            let (mut head, mut response) = self.send(base, request).await?;
            let (latency_ms, mut body) = (started.elapsed().as_millis() as u64, Vec::new());
            while let Some(chunk) = response.chunk().await.map_err(cause)? {
                body.extend(chunk);
                if body.len() as u64 > max_bytes {
                    return Err(format!("its response is over {max_bytes} bytes").into());
                }
            }
            let body =
                head.headers.unpack(body, max_bytes).map_err(|flaw| format!("it sent a body {flaw}"))?;
            Ok(Heard {
                head,
                body: body.into(),
                latency_ms,
                body_ms: started.elapsed().as_millis() as u64 - latency_ms,
            })
        };
        let run = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let runtime = runtime.map_err(|error| error.to_string())?;
            let heard = runtime.block_on(async { tokio::time::timeout(limit, call).await });
            // A lookup of the host's name cannot be cancelled, and must not be waited for.
            runtime.shutdown_background();
            heard.unwrap_or_else(|_| Err("it did not answer in time".into()))
        };
        std::thread::scope(|scope| scope.spawn(run).join())
            .unwrap_or_else(|_| Err("the call panicked".into()))
    }
}

/// The usual checks, except that a server may show the very certificate that the user trusts, as OpenSSL allows.
#[derive(Debug)]
struct Verifier {
    usual: Arc<WebPkiServerVerifier>,
    roots: Vec<CertificateDer<'static>>,
}

type Verified<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Verified<ServerCertVerified> {
        if !self.roots.contains(own) {
            return self.usual.verify_server_cert(own, chain, name, ocsp, now);
        }
        verify_server_name(&own.try_into()?, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        self.usual.verify_tls12_signature(message, own, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        self.usual.verify_tls13_signature(message, own, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
