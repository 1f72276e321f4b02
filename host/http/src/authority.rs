//! A certificate authority for one run. Its key is never written, and it is never installed anywhere.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use bulwark_common::InputError;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::TlsAcceptor;

pub struct CertificateAuthority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    acceptors: Mutex<BTreeMap<String, TlsAcceptor>>,
    /// Hosts whose certificate the agent has been seen to accept.
    accepted: Mutex<BTreeSet<String>>,
}

impl CertificateAuthority {
    pub fn new() -> Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "Bulwark, for one run");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
        Ok(Self { issuer, acceptors: Mutex::default(), accepted: Mutex::default() })
    }

    pub fn pem(&self) -> String {
        self.issuer.pem()
    }

    pub fn acceptor(&self, host: &str) -> Result<TlsAcceptor> {
        let mut acceptors = self.acceptors.lock().expect("no holder panics");
        if let Some(known) = acceptors.get(host) {
            return Ok(known.clone());
        }
        let mut params = CertificateParams::new([host.trim_matches(['[', ']']).to_owned()])?;
        params.distinguished_name.push(DnType::CommonName, "Bulwark stand-in");
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python checks for this since 3.13.
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let chain = vec![params.signed_by(&key, &self.issuer)?.der().clone()];
        let mut config = ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(acceptors.entry(host.into()).or_insert(Arc::new(config).into()).clone())
    }

    pub fn note_accepted(&self, host: &str) {
        self.accepted.lock().expect("no holder panics").insert(host.into());
    }

    pub fn was_accepted(&self, host: &str) -> bool {
        self.accepted.lock().expect("no holder panics").contains(host)
    }
}

/// Makes the error for a failed TLS handshake. Agents often hide these, which would give a false verdict.
pub fn handshake_error(host: &str, cause: &str) -> InputError {
    let hint = if cause.contains("protocol") {
        "Bulwark's proxy speaks HTTP/1.1, and not gRPC or HTTP/2 alone; use the client's HTTP transport"
    } else {
        "that client ignores SSL_CERT_FILE, REQUESTS_CA_BUNDLE and NODE_EXTRA_CA_CERTS; have it trust the file in \
         BULWARK_CA_FILE when that is set, or take its base URL from a variable that the service's `env` names"
    };
    InputError::new(format!("the agent's TLS handshake with {host} failed: {cause}")).hint(hint)
}

#[expect(
    deprecated,
    reason = "the other provider adds post-quantum key exchange, and minutes of C to every build"
)]
pub fn crypto_provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

pub fn random() -> u128 {
    let mut bytes = [0; 16];
    crypto_provider().secure_random.fill(&mut bytes).expect("the system has random numbers");
    u128::from_le_bytes(bytes)
}
