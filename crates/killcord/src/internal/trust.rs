//! Whose certificates a controller may show.

use std::path::Path;
use std::sync::Arc;

use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};

/// Trusts only the authorities in `ca_file` if there is one, and otherwise the system's.
pub fn connector(ca_file: Option<&Path>) -> Result<TlsConnector, String> {
    let authorities: Vec<_> = match ca_file {
        Some(path) => CertificateDer::pem_file_iter(path)
            .and_then(Iterator::collect)
            .map_err(|error| format!("cannot read {}: {error}", path.display()))?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(authorities);
    if roots.is_empty() {
        let place = ca_file.map_or("this system".into(), |path| path.display().to_string());
        return Err(format!(
            "{place} holds no certificate authority; name a PEM file in KILLCORD_CA_FILE"
        ));
    }
    // Named, since the host program may link another provider too.
    let config = ClientConfig::builder_with_provider(crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions();
    Ok(Arc::new(
        config
            .map_err(|error| error.to_string())?
            .with_root_certificates(roots)
            .with_no_client_auth(),
    )
    .into())
}
