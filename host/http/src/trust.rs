//! Which certificates of real services Bulwark trusts.

use std::sync::Arc;

use anyhow::Result;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

/// Variables that name more root certificates, beside `SSL_CERT_FILE` and `SSL_CERT_DIR`.
const EXTRA_ROOTS: [&str; 3] = ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"];

#[expect(deprecated, reason = "the other one's post-quantum key exchange adds minutes of C to every build")]
pub fn crypto_provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

pub fn trusted_roots() -> Vec<CertificateDer<'static>> {
    let files =
        EXTRA_ROOTS.iter().filter_map(|name| CertificateDer::pem_file_iter(std::env::var_os(name)?).ok());
    let mut roots: Vec<_> =
        rustls_native_certs::load_native_certs().certs.into_iter().chain(files.flatten().flatten()).collect();
    roots.sort_by(|a, b| a[..].cmp(&b[..]));
    roots.dedup();
    roots
}

pub fn client_config() -> Result<ClientConfig> {
    let (roots, mut store) = (trusted_roots(), RootCertStore::empty());
    store.add_parsable_certificates(roots.iter().cloned());
    let builder =
        ClientConfig::builder_with_provider(crypto_provider()).with_safe_default_protocol_versions()?;
    let config = match WebPkiServerVerifier::builder_with_provider(store.into(), crypto_provider()).build() {
        Ok(standard) => builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(CertificateVerifier { standard, roots })),
        // With no roots at all, plain HTTP still works.
        Err(_) => builder.with_root_certificates(RootCertStore::empty()),
    };
    Ok(config.with_no_client_auth())
}

/// Verifies certificates as usual, but also accepts a trusted root as a server's own, as OpenSSL does.
#[derive(Debug)]
struct CertificateVerifier {
    standard: Arc<WebPkiServerVerifier>,
    roots: Vec<CertificateDer<'static>>,
}

type Signature = DigitallySignedStruct;
type SignatureCheck = Result<HandshakeSignatureValid, rustls::Error>;

impl ServerCertVerifier for CertificateVerifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if !self.roots.contains(own) {
            return self.standard.verify_server_cert(own, chain, name, ocsp, now);
        }
        verify_server_name(&own.try_into()?, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(&self, data: &[u8], own: &CertificateDer, sig: &Signature) -> SignatureCheck {
        self.standard.verify_tls12_signature(data, own, sig)
    }

    fn verify_tls13_signature(&self, data: &[u8], own: &CertificateDer, sig: &Signature) -> SignatureCheck {
        self.standard.verify_tls13_signature(data, own, sig)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.standard.supported_verify_schemes()
    }
}
