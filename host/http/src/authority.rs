//! A certificate authority for one run. Its key is never written, and it is never installed anywhere.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use pem::{EncodeConfig, LineEnding, Pem};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::TlsAcceptor;

use crate::trust::{crypto_provider, trusted_roots};

pub struct CertificateAuthority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    acceptors: Mutex<BTreeMap<String, TlsAcceptor>>,
    /// Hosts whose certificate the agent has been seen to accept.
    pub(crate) accepted: Mutex<BTreeSet<String>>,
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

    /// Returns this certificate followed by the system's roots, for an agent that also uses the network.
    pub fn pem_with_system_roots(&self) -> String {
        let config = EncodeConfig::new().set_line_ending(LineEnding::LF);
        let encode = |root: &[u8]| pem::encode_config(&Pem::new("CERTIFICATE", root), config);
        trusted_roots().iter().fold(self.pem(), |text, root| text + &encode(root))
    }

    /// Returns an acceptor that shows a certificate for `host`, which is made on first use.
    pub(crate) fn acceptor(&self, host: &str) -> Result<TlsAcceptor> {
        let mut acceptors = self.acceptors.lock();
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
}
