//! The built-in certificate authority, and the certificates that it issues.

mod authority;
mod store;

use std::{
    collections::BTreeMap,
    io::Write,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::Path,
    time::Duration,
};

use anyhow::{Context, bail};
use jiff::Timestamp;
use k8s_openapi::{
    ByteString, api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use x509_parser::extensions::GeneralName;

pub use self::{
    authority::{Authority, LONGEST_LIFETIME, signing_request},
    store::{CA_SECRET, ca_of, load_or_create},
};
use crate::identity::Identity;

/// How long a certificate lasts unless the issuer says otherwise.
pub const DEFAULT_LIFETIME: Duration = Duration::from_secs(90 * 24 * 3600);
/// Built-in certificates start this long before they are issued, for peers whose clocks are behind.
const BACKDATE: Duration = Duration::from_secs(3600);
/// Starts the name of each built-in CA, which is how its certificates are told from others.
const CA_NAME: &str = "Decant built-in CA";

const CERT: &str = "tls.crt";
const KEY: &str = "tls.key";
const CA: &str = "ca.crt";

/// A certificate, its key and the CAs to trust, as PEM: what `--tls-dir` holds.
#[derive(Clone, PartialEq, Eq)]
pub struct Bundle {
    pub cert: String,
    pub key: String,
    pub ca: String,
}

impl Bundle {
    pub fn read_dir(dir: &Path) -> anyhow::Result<Self> {
        Self::read(|name| {
            let path = dir.join(name);
            std::fs::read_to_string(&path)
                .with_context(|| format!("cannot read {}", path.display()))
        })
    }

    /// Replaces each file in one step. The files, and a new folder, are for their owner alone.
    pub fn write_dir(&self, dir: &Path) -> anyhow::Result<()> {
        let write = || -> std::io::Result<()> {
            std::fs::DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(dir)?;
            for (name, pem) in self.files() {
                let draft = dir.join(format!(".{name}.{:x}", fastrand::u64(..)));
                let mut options = std::fs::File::options();
                let mut file = options
                    .write(true)
                    .create_new(true)
                    .mode(0o600)
                    .open(&draft)?;
                file.write_all(pem.as_bytes())?;
                file.sync_all()?;
                std::fs::rename(draft, dir.join(name))?;
            }
            Ok(())
        };
        write().with_context(|| format!("cannot write to {}", dir.display()))
    }

    pub fn from_secret(secret: &Secret) -> anyhow::Result<Self> {
        Self::read(|name| secret_text(secret, name))
    }

    /// A `kubernetes.io/tls` Secret, to be mounted as `--tls-dir`.
    pub fn to_secret(&self, namespace: &str, name: &str) -> Secret {
        Secret {
            type_: Some("kubernetes.io/tls".into()),
            ..secret(namespace, name, self.files())
        }
    }

    pub fn certificate(&self) -> anyhow::Result<Certificate> {
        let der = CertificateDer::from_pem_slice(self.cert.as_bytes());
        Certificate::parse(&der.context("tls.crt holds no PEM certificate")?)
    }

    fn read(file: impl Fn(&str) -> anyhow::Result<String>) -> anyhow::Result<Self> {
        Ok(Self {
            cert: file(CERT)?,
            key: file(KEY)?,
            ca: file(CA)?,
        })
    }

    fn files(&self) -> [(&str, &str); 3] {
        [(CA, &self.ca), (KEY, &self.key), (CERT, &self.cert)]
    }
}

fn secret<'a>(
    namespace: &str,
    name: &str,
    files: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> Secret {
    let data = files
        .into_iter()
        .map(|(name, pem)| (name.into(), ByteString(pem.into())));
    Secret {
        metadata: ObjectMeta {
            namespace: Some(namespace.into()),
            name: Some(name.into()),
            labels: Some(BTreeMap::from([(
                "app.kubernetes.io/part-of".into(),
                "decant".into(),
            )])),
            ..ObjectMeta::default()
        },
        data: Some(data.collect()),
        ..Secret::default()
    }
}

fn secret_text(secret: &Secret, name: &str) -> anyhow::Result<String> {
    let bytes = secret.data.as_ref().and_then(|data| data.get(name));
    let bytes = bytes.with_context(|| format!("it has no {name}"))?;
    String::from_utf8(bytes.0.clone()).with_context(|| format!("its {name} is not PEM"))
}

/// What a certificate says. Parsing it does not verify it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certificate {
    pub identity: Identity,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    /// Whether a built-in CA issued it, and so can renew it.
    pub built_in: bool,
}

impl Certificate {
    pub fn parse(der: &[u8]) -> anyhow::Result<Self> {
        let (_, x509) = x509_parser::parse_x509_certificate(der).context("not a certificate")?;
        let names = x509.subject_alternative_name()?;
        let names = names.iter().flat_map(|names| &names.value.general_names);
        let mut identities = names.filter_map(|name| match name {
            GeneralName::URI(uri) => Identity::from_uri(uri),
            _ => None,
        });
        let (Some(identity), None) = (identities.next(), identities.next()) else {
            bail!("the certificate needs exactly one URI SAN under spiffe://decant/");
        };
        let issuer = x509
            .issuer()
            .iter_common_name()
            .next()
            .and_then(|name| name.as_str().ok());
        let (not_before, not_after) = validity(&x509)?;
        Ok(Self {
            identity: identity?,
            not_before,
            not_after,
            built_in: issuer.is_some_and(|name| name.starts_with(CA_NAME)),
        })
    }

    /// When `share` (0 to 1) of a built-in certificate's life has passed.
    pub fn aged(&self, share: f64) -> Timestamp {
        aged(self.not_before, self.not_after, share)
    }
}

fn validity(
    x509: &x509_parser::prelude::X509Certificate,
) -> anyhow::Result<(Timestamp, Timestamp)> {
    // "No expiry" is written as the last second of 9999, which jiff cannot hold.
    let time = |seconds: i64| Timestamp::from_second(seconds.min(Timestamp::MAX.as_second()));
    let validity = x509.validity();
    Ok((
        time(validity.not_before.timestamp())?,
        time(validity.not_after.timestamp())?,
    ))
}

fn aged(not_before: Timestamp, not_after: Timestamp, share: f64) -> Timestamp {
    let issued = not_before
        .saturating_add(BACKDATE)
        .unwrap_or(not_after)
        .min(not_after);
    issued
        + not_after
            .duration_since(issued)
            .mul_f64(share.clamp(0.0, 1.0))
}

/// Sleeps until the wall clock shows `time`, looking again every hour in case it has been set.
pub async fn sleep_until(time: Timestamp) {
    while let Ok(left) = Duration::try_from(time.duration_since(Timestamp::now())) {
        tokio::time::sleep(left.min(Duration::from_secs(3600))).await;
    }
}
