//! TLS on the controller's port.

use std::path::Path;

use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{CipherSuite, ServerConfig};

#[derive(Clone)]
pub struct Tls(ServerConfig);

impl Tls {
    pub fn config(&self) -> ServerConfig {
        self.0.clone()
    }

    /// Both files are PEM. The first may hold a chain, with the controller's certificate first.
    pub fn load(certificate: &Path, key: &Path) -> Result<Self, String> {
        let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
        let chain = chain.map_err(|error| {
            format!("cannot read the certificate {}: {error}", certificate.display())
        })?;
        let private = PrivateKeyDer::from_pem_file(key)
            .map_err(|error| format!("cannot read the key {}: {error}", key.display()))?;
        // Processors have instructions for SHA-256 and not for SHA-384, which saves a tenth of a handshake.
        let mut provider = aws_lc_rs::default_provider();
        provider
            .cipher_suites
            .sort_by_key(|it| it.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
        let config = ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .and_then(|config| config.with_no_client_auth().with_single_cert(chain, private));
        let config = config.map_err(|error| {
            format!("cannot use {} with {}: {error}", certificate.display(), key.display())
        })?;
        Ok(Self(config))
    }
}
