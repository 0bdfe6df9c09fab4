//! Signs certificates, and replaces its own key without cutting anyone off.
//!
//! Halfway through a CA's life its successor is made and joins the trusted set, which every
//! renewal hands out. The successor signs only from three quarters of that life on. No certificate
//! lasts longer than a fifth of it, so by then everyone who is still valid trusts the successor.

use std::time::Duration;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SanType,
    SerialNumber,
};
use rustls::pki_types::{CertificateDer, pem::PemObject};

use super::{BACKDATE, Bundle, CA_NAME, aged, validity};
use crate::identity::Identity;

const CA_LIFETIME: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
const SUCCESSOR_MADE: f64 = 0.5;
const SUCCESSOR_SIGNS: f64 = 0.75;
pub const LONGEST_LIFETIME: Duration = Duration::from_secs(CA_LIFETIME.as_secs() / 5);

/// The built-in CA, with its predecessor while that is still valid.
#[derive(Clone, PartialEq, Eq)]
pub struct Authority {
    pub(super) newest: Root,
    pub(super) previous: Option<Root>,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Root {
    pub cert: String,
    pub key: String,
    not_before: Timestamp,
    not_after: Timestamp,
}

impl Root {
    fn generate(now: Timestamp) -> anyhow::Result<Self> {
        let key = KeyPair::generate()?;
        let name = format!("{CA_NAME} {:08x}", fastrand::u32(..));
        let mut params = params(&name, now, now + CA_LIFETIME)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Self::parse(params.self_signed(&key)?.pem(), key.serialize_pem())
    }

    pub fn parse(cert: String, key: String) -> anyhow::Result<Self> {
        let der = CertificateDer::from_pem_slice(cert.as_bytes()).context("no PEM certificate")?;
        let (_, x509) = x509_parser::parse_x509_certificate(&der)?;
        let public = KeyPair::from_pem(&key)?.subject_public_key_info();
        ensure!(
            x509.public_key().raw == public,
            "its key does not belong to its certificate"
        );
        let (not_before, not_after) = validity(&x509)?;
        Ok(Self {
            cert,
            key,
            not_before,
            not_after,
        })
    }

    fn aged(&self, share: f64) -> Timestamp {
        aged(self.not_before, self.not_after, share)
    }
}

impl Authority {
    pub fn generate(now: Timestamp) -> anyhow::Result<Self> {
        Ok(Self {
            newest: Root::generate(now)?,
            previous: None,
        })
    }

    /// The CAs to trust, as PEM.
    pub fn trusted(&self) -> String {
        self.previous
            .iter()
            .chain([&self.newest])
            .map(|root| root.cert.as_str())
            .collect()
    }

    /// When this CA needs a successor.
    pub fn renewal_due(&self) -> Timestamp {
        self.newest.aged(SUCCESSOR_MADE)
    }

    pub(super) fn with_successor(&self, now: Timestamp) -> anyhow::Result<Self> {
        let previous = Some(self.newest.clone()).filter(|root| root.not_after > now);
        Ok(Self {
            newest: Root::generate(now)?,
            previous,
        })
    }

    /// Makes a key and its certificate. Each names `localhost` as well as `dns_names` (which may
    /// be IP addresses), so that grpcurl can reach any service through a port-forward.
    pub fn issue(
        &self,
        identity: &Identity,
        dns_names: &[String],
        lifetime: Duration,
        now: Timestamp,
    ) -> anyhow::Result<Bundle> {
        let key = KeyPair::generate()?;
        let cert = self.certify(&key, identity, dns_names, lifetime, now)?;
        Ok(Bundle {
            cert,
            key: key.serialize_pem(),
            ca: self.trusted(),
        })
    }

    /// Certifies the key in a PEM signing request as `identity`. All else in the request is ignored.
    pub fn sign(
        &self,
        request: &str,
        identity: &Identity,
        lifetime: Duration,
        now: Timestamp,
    ) -> anyhow::Result<String> {
        let request = CertificateSigningRequestParams::from_pem(request)
            .context("not a valid PEM certificate signing request")?;
        self.certify(&request.public_key, identity, &[], lifetime, now)
    }

    fn certify(
        &self,
        key: &impl PublicKeyData,
        identity: &Identity,
        dns_names: &[String],
        lifetime: Duration,
        now: Timestamp,
    ) -> anyhow::Result<String> {
        ensure!(
            lifetime <= LONGEST_LIFETIME,
            "a certificate can last 730 days at most; choose a shorter lifetime"
        );
        let root = match &self.previous {
            Some(previous) if now < previous.aged(SUCCESSOR_SIGNS) => previous,
            _ => &self.newest,
        };
        // A common name holds 64 characters at most, and is only there to be read.
        let name: String = identity.to_string().chars().take(64).collect();
        let mut params = params(&name, now, (now + lifetime).min(root.not_after))?;
        let local = ["localhost", "127.0.0.1", "::1"].map(String::from);
        params.subject_alt_names = CertificateParams::new([&local, dns_names].concat())
            .context("a DNS name is not ASCII")?
            .subject_alt_names;
        params
            .subject_alt_names
            .push(SanType::URI(identity.uri().try_into()?));
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        if !matches!(identity, Identity::Operator(_) | Identity::Viewer(_)) {
            params
                .extended_key_usages
                .push(ExtendedKeyUsagePurpose::ServerAuth);
        }
        let issuer = Issuer::from_ca_cert_pem(&root.cert, KeyPair::from_pem(&root.key)?)?;
        Ok(params.signed_by(key, &issuer)?.pem())
    }
}

fn params(name: &str, now: Timestamp, end: Timestamp) -> anyhow::Result<CertificateParams> {
    let time = |time: Timestamp| time::OffsetDateTime::from_unix_timestamp(time.as_second());
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    // rcgen would derive the serial number from the key, which a renewal keeps.
    params.serial_number = Some(SerialNumber::from(fastrand::u64(1..)));
    params.not_before = time(now - BACKDATE)?;
    params.not_after = time(end)?;
    Ok(params)
}

/// A PEM signing request for a PEM key.
pub fn signing_request(key: &str) -> anyhow::Result<String> {
    Ok(CertificateParams::default()
        .serialize_request(&KeyPair::from_pem(key)?)?
        .pem()?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::pki::{Certificate, DEFAULT_LIFETIME};

    fn der(pem: &str) -> CertificateDer<'static> {
        CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()
    }

    fn trusts(holder: &Bundle, other: &Bundle, now: Timestamp) -> bool {
        let time = Duration::from_secs(now.as_second().unsigned_abs());
        let time = rustls::pki_types::UnixTime::since_unix_epoch(time);
        let verifier = crate::tls::client_verifier(&holder.ca).unwrap();
        verifier
            .verify_client_cert(&der(&other.cert), &[], time)
            .is_ok()
    }

    #[test]
    fn peers_that_renew_as_late_as_they_can_trust_each_other_through_three_cas() {
        let mut now = Timestamp::UNIX_EPOCH + CA_LIFETIME;
        let mut authority = Authority::generate(now).unwrap();
        let first = authority.trusted();
        let issue = |ca: &Authority, now| {
            ca.issue(&Identity::Decider, &[], LONGEST_LIFETIME, now)
                .unwrap()
        };
        let mut slow = issue(&authority, now);
        let step = Duration::from_secs(30 * 24 * 3600);
        for _ in 0..180 {
            now += step;
            if now >= authority.renewal_due() {
                authority = authority.with_successor(now).unwrap();
            }
            let fresh = issue(&authority, now);
            assert!(
                trusts(&slow, &fresh, now) && trusts(&fresh, &slow, now),
                "at {now}"
            );
            if slow.certificate().unwrap().not_after < now + step {
                slow = fresh;
            }
        }
        assert!(!authority.trusted().contains(&first));
    }

    #[test]
    fn a_signing_request_cannot_choose_its_identity_or_become_a_ca() {
        let mut requested = CertificateParams::default();
        requested.subject_alt_names =
            vec![SanType::URI(Identity::Decider.uri().try_into().unwrap())];
        requested.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let request = requested
            .serialize_request(&KeyPair::generate().unwrap())
            .unwrap()
            .pem()
            .unwrap();
        let (now, viewer) = (Timestamp::now(), Identity::Viewer("v".into()));
        let authority = Authority::generate(now).unwrap();
        let cert = der(&authority
            .sign(&request, &viewer, DEFAULT_LIFETIME, now)
            .unwrap());
        assert_eq!(Certificate::parse(&cert).unwrap().identity, viewer);
        assert!(
            !x509_parser::parse_x509_certificate(&cert)
                .unwrap()
                .1
                .is_ca()
        );
    }

    #[test]
    fn a_certificate_with_no_identity_or_two_has_none() {
        for uris in [
            vec![],
            vec!["spiffe://decant/viewer/v", "spiffe://decant/decider"],
        ] {
            let mut params = CertificateParams::new(["localhost".to_owned()]).unwrap();
            params.subject_alt_names.extend(
                uris.into_iter()
                    .map(|u| SanType::URI(u.try_into().unwrap())),
            );
            let cert = params.self_signed(&KeyPair::generate().unwrap()).unwrap();
            assert!(
                Certificate::parse(cert.der())
                    .unwrap_err()
                    .to_string()
                    .contains("exactly one")
            );
        }
    }

    #[test]
    fn a_damaged_certificate_is_refused_or_read_whole() {
        let now = Timestamp::now();
        let bundle =
            Authority::generate(now)
                .unwrap()
                .issue(&Identity::Decider, &[], DEFAULT_LIFETIME, now);
        let good = der(&bundle.unwrap().cert).to_vec();
        proptest!(crate::seeded(), |(at: prop::sample::Index, byte: u8)| {
            let mut damaged = good.clone();
            *at.get_mut(&mut damaged) = byte;
            if let Ok(certificate) = Certificate::parse(&damaged) {
                prop_assert_eq!(&certificate.identity, &Identity::Decider);
                prop_assert!(certificate.aged(0.5) <= certificate.not_after);
            }
            prop_assert!(Certificate::parse(&good[..at.index(good.len())]).is_err());
        });
    }
}
