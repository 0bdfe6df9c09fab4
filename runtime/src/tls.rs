//! Mutual TLS with credentials that can change while the program runs.
//!
//! A folder is read again for each handshake, so nothing has to watch it. While its files are
//! unreadable or do not fit together, as in the middle of a renewal, the last good set stays in use.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use anyhow::{Context, anyhow, ensure};
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::gauge::ConstGauge,
};
use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme,
    client::{
        Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, WebPkiSupportedAlgorithms, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::{
        NoServerSessionStorage, ParsedCertificate, WebPkiClientVerifier, danger::ClientCertVerifier,
    },
};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{
    http::Metrics,
    identity::Identity,
    lock,
    pki::{Bundle, Certificate},
    text,
};

/// Chooses rustls's cryptography for libraries that ask for the default. Safe to repeat.
pub fn install_provider() {
    let _ = aws_lc_rs::default_provider().install_default();
}

pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

/// A connection, with or without TLS.
pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

#[derive(Clone)]
pub enum Security {
    /// For loopback only. Whoever connects may do everything.
    Plaintext,
    Tls(Credentials),
}

impl Security {
    /// The certificate in use now.
    pub fn certificate(&self) -> Option<Certificate> {
        match self {
            Self::Plaintext => None,
            Self::Tls(credentials) => Some(credentials.certificate()),
        }
    }
}

/// A program's own certificate and key, and the CAs that it trusts. Clones change together.
#[derive(Clone)]
pub struct Credentials(Arc<Mutex<State>>);

struct State {
    loaded: Arc<Loaded>,
    /// The folder, and what it held when last read.
    dir: Option<(PathBuf, Bundle)>,
}

pub(crate) struct Loaded {
    pub bundle: Bundle,
    pub certificate: Certificate,
    pub server: Arc<ServerConfig>,
    pub client: Arc<ClientConfig>,
}

impl Credentials {
    pub fn from_dir(dir: &Path) -> anyhow::Result<Self> {
        let load = || {
            let bundle = Bundle::read_dir(dir)?;
            let loaded = Loaded::new(bundle.clone())?;
            anyhow::Ok(State {
                loaded,
                dir: Some((dir.to_owned(), bundle)),
            })
        };
        let state = load().map_err(|error| {
            anyhow!(
                "cannot use the certificate in {}: {}; \
                 --tls-dir needs the tls.crt, tls.key and ca.crt that `decant enrol` writes",
                dir.display(),
                text::chain(error.as_ref())
            )
        })?;
        Ok(Self(Arc::new(Mutex::new(state))))
    }

    pub fn from_bundle(bundle: Bundle) -> anyhow::Result<Self> {
        Ok(Self(Arc::new(Mutex::new(State {
            loaded: Loaded::new(bundle)?,
            dir: None,
        }))))
    }

    /// Uses `bundle` for new connections, until the folder (if there is one) next changes.
    pub fn replace(&self, bundle: Bundle) -> anyhow::Result<()> {
        lock(&self.0).loaded = Loaded::new(bundle)?;
        Ok(())
    }

    pub fn certificate(&self) -> Certificate {
        self.current().certificate.clone()
    }

    pub fn bundle(&self) -> Bundle {
        self.current().bundle.clone()
    }

    pub fn dir(&self) -> Option<PathBuf> {
        lock(&self.0).dir.as_ref().map(|(dir, _)| dir.clone())
    }

    pub(crate) fn current(&self) -> Arc<Loaded> {
        let State { loaded, dir } = &mut *lock(&self.0);
        if let Some((dir, last)) = dir
            && let Ok(bundle) = Bundle::read_dir(dir)
            && bundle != *last
        {
            *last = bundle.clone();
            match Loaded::new(bundle) {
                Ok(fresh) => {
                    tracing::info!(expires = %fresh.certificate.not_after, "using new TLS files");
                    *loaded = fresh;
                }
                Err(error) => {
                    let error = text::chain(error.as_ref());
                    tracing::warn!(error, "cannot use the new TLS files; keeping the old ones");
                }
            }
        }
        loaded.clone()
    }
}

/// Exports when the certificate in use expires, as `decant_certificate_expiry_timestamp_seconds`.
pub(crate) fn export_expiry(credentials: &Credentials, metrics: &Metrics) {
    metrics.collect(Expiry(credentials.clone()));
}

struct Expiry(Credentials);

impl fmt::Debug for Expiry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Expiry")
    }
}

impl Collector for Expiry {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let gauge = ConstGauge::new(self.0.current().certificate.not_after.as_second());
        let (name, help) = (
            "certificate_expiry_timestamp_seconds",
            "When our certificate expires",
        );
        gauge.encode(encoder.encode_descriptor(name, help, None, gauge.metric_type())?)
    }
}

impl Loaded {
    fn new(bundle: Bundle) -> anyhow::Result<Arc<Self>> {
        let certificate = bundle.certificate()?;
        let chain = certificates(&bundle.cert).context("tls.crt")?;
        let key = PrivateKeyDer::from_pem_slice(bundle.key.as_bytes())
            .context("tls.key holds no PEM key")?;
        let versions = [&rustls::version::TLS13];

        let mut server = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&versions)?
            .with_client_cert_verifier(client_verifier(&bundle.ca)?)
            .with_single_cert(chain.clone(), key.clone_key())
            .context("tls.key does not belong to tls.crt")?;
        let verifier = DeciderVerifier {
            roots: roots(&bundle.ca)?,
            algorithms: provider().signature_verification_algorithms,
        };
        let mut client = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&versions)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_client_auth_cert(chain, key)?;

        server.alpn_protocols = vec![b"h2".to_vec()];
        client.alpn_protocols = vec![b"h2".to_vec()];
        // A resumed session would skip the check of the certificate.
        server.session_storage = Arc::new(NoServerSessionStorage {});
        server.send_tls13_tickets = 0;
        client.resumption = Resumption::disabled();
        Ok(Arc::new(Self {
            bundle,
            certificate,
            server: server.into(),
            client: client.into(),
        }))
    }
}

fn certificates(pem: &str) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>()?;
    ensure!(!all.is_empty(), "it holds no PEM certificate");
    Ok(all)
}

fn roots(pem: &str) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(pem).context("ca.crt")? {
        roots.add(certificate).context("ca.crt")?;
    }
    Ok(roots)
}

pub(crate) fn client_verifier(ca: &str) -> anyhow::Result<Arc<dyn ClientCertVerifier>> {
    Ok(WebPkiClientVerifier::builder_with_provider(roots(ca)?.into(), provider()).build()?)
}

/// Accepts a server that a trusted CA has certified as the decider, under any host name. A name
/// would prove less: agents hold server certificates from the same CA.
#[derive(Debug)]
struct DeciderVerifier {
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for DeciderVerifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        rustls::client::verify_server_cert_signed_by_trust_anchor(
            &ParsedCertificate::try_from(end_entity)?,
            &self.roots,
            intermediates,
            now,
            self.algorithms.all,
        )?;
        let refusal = match Certificate::parse(end_entity).map(|c| c.identity) {
            Ok(Identity::Decider) => return Ok(ServerCertVerified::assertion()),
            Ok(other) => format!("the server is {other}, not the decider"),
            Err(error) => format!("the server is not the decider: {error}"),
        };
        Err(rustls::Error::General(refusal))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls12_signature(message, cert, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature(message, cert, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
