//! Whose certificates a controller may show.

use std::env;
use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use rustls_native_certs::{load_certs_from_paths, load_native_certs};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::client::WantsClientCert;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{self, ClientConfig, ConfigBuilder, RootCertStore, crypto};

/// Trusts only the authorities in `ca_file` if there is one, and otherwise the system's.
pub fn connector(ca_file: Option<&Path>) -> Result<TlsConnector, String> {
    connector_in(Path::new(""), ca_file)
}

pub(super) fn connector_in(here: &Path, ca_file: Option<&Path>) -> Result<TlsConnector, String> {
    let authorities: Vec<_> = match ca_file {
        Some(path) => CertificateDer::pem_file_iter(path)
            .and_then(Iterator::collect)
            .map_err(|error| format!("cannot read {}: {error}", path.display()))?,
        None => system_authorities(here),
    };
    let roots = roots(authorities);
    if roots.is_empty() {
        let place = ca_file.map_or("this system".into(), |path| path.display().to_string());
        return Err(format!(
            "{place} holds no certificate authority; name a PEM file in KILLCORD_CA_FILE"
        ));
    }
    let config = trusting(roots).map_err(|error| error.to_string())?;
    Ok(Arc::new(config.with_no_client_auth()).into())
}

/// The same for authorities that have been read, with a certificate and key to show if there are any.
pub fn from_pem(
    ca: Option<&[u8]>,
    identity: Option<&(Vec<u8>, Vec<u8>)>,
) -> Result<TlsConnector, Box<dyn Error>> {
    let certificates = |pem| CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    let config = trusting(roots(ca.map_or_else(|| Ok(load_native_certs().certs), certificates)?))?;
    let config = match identity {
        Some((chain, key)) => config
            .with_client_auth_cert(certificates(chain)?, PrivateKeyDer::from_pem_slice(key)?)?,
        None => config.with_no_client_auth(),
    };
    Ok(Arc::new(config).into())
}

fn roots(authorities: Vec<CertificateDer>) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(authorities);
    roots
}

fn trusting(
    roots: RootCertStore,
) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>, rustls::Error> {
    // Named, since the host program may link another provider too.
    let config = ClientConfig::builder_with_provider(crypto::aws_lc_rs::default_provider().into());
    Ok(config.with_safe_default_protocol_versions()?.with_root_certificates(roots))
}

/// The library would follow OpenSSL's variables from wherever the program is by now.
fn system_authorities(here: &Path) -> Vec<CertificateDer<'static>> {
    let file = env::var_os("SSL_CERT_FILE").map(|file| here.join(file));
    let folders = env::var_os("SSL_CERT_DIR").unwrap_or_default();
    let folders: Vec<_> =
        env::split_paths(&folders).filter(|folder| !folder.as_os_str().is_empty()).collect();
    if file.is_none() && folders.is_empty() {
        return load_native_certs().certs;
    }
    let mut authorities = load_certs_from_paths(file.as_deref(), None).certs;
    for folder in folders {
        authorities.extend(load_certs_from_paths(None, Some(&here.join(folder))).certs);
    }
    authorities
}
