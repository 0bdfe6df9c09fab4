//! A client for an API server whose own certificate is what the kubeconfig trusts.
//!
//! Go accepts a server certificate that is itself among the roots, so kubectl works with what
//! `openssl req -x509` makes. webpki refuses it for being a CA, or for lacking its issuer, and kube
//! takes no verifier, so such a client is put together here from kube's parts.

use std::sync::Arc;

use http::{Request, Response, Uri};
use http_body_util::BodyExt;
use hyper::rt::{Read, Write};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::{
    client::{
        legacy::{
            self,
            connect::{
                Connection, HttpConnector,
                proxy::{SocksV5, Tunnel},
            },
        },
        proxy::matcher::Matcher,
    },
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Config,
    client::{Body, ClientBuilder, ConfigExt, DynBody},
};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};
use tower::{BoxError, Service, ServiceBuilder, ServiceExt, util::BoxService};

type Builder = ClientBuilder<BoxService<Request<Body>, Response<Box<DynBody>>, BoxError>>;

/// `None` if kube's own client will do.
pub(super) fn builder(config: &Config) -> kube::Result<Option<Builder>> {
    let host = config.cluster_url.host().unwrap_or_default();
    let name = config.tls_server_name.as_deref().unwrap_or(host);
    let Ok(name) = ServerName::try_from(name.trim_matches(['[', ']']).to_owned()) else {
        return Ok(None);
    };
    let roots = config.root_cert.as_deref().unwrap_or_default();
    let (Some(verifier), false) = (Pinned::new(roots, &name), config.accept_invalid_certs) else {
        return Ok(None);
    };
    let mut tls = config.rustls_client_config()?;
    tls.dangerous().set_certificate_verifier(Arc::new(verifier));

    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_connect_timeout(config.connect_timeout);
    let Some(proxy) = config.proxy_url.clone() else {
        return over(tcp, tls, name, config).map(Some);
    };
    if matches!(proxy.scheme_str(), Some("socks5" | "socks5h")) {
        return over(SocksV5::new(proxy, tcp), tls, name, config).map(Some);
    }
    let matcher = Matcher::builder().all(proxy.to_string()).build();
    let intercept = matcher.intercept(&config.cluster_url);
    let mut tunnel = Tunnel::new(proxy, config.rustls_https_connector_with_connector(tcp)?);
    if let Some(credentials) = intercept.as_ref().and_then(|it| it.basic_auth()) {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    over(tunnel, tls, name, config).map(Some)
}

fn over<C>(
    connector: C,
    tls: ClientConfig,
    name: ServerName<'static>,
    config: &Config,
) -> kube::Result<Builder>
where
    C: Service<Uri, Future: Send + 'static, Error: Into<BoxError>> + Clone + Send + Sync + 'static,
    C::Response: Connection + Read + Write + Send + Unpin + 'static,
{
    let connector = HttpsConnectorBuilder::new()
        .with_tls_config(tls)
        .https_or_http()
        .with_server_name_resolver(FixedServerNameResolver::new(name))
        .enable_http1()
        .wrap_connector(connector);
    let client = legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build::<_, Body>(connector);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(client)
        .map_response(|response| {
            response.map(|body| Box::new(body.map_err(BoxError::from)) as Box<DynBody>)
        });
    Ok(ClientBuilder::new(
        BoxService::new(service),
        &config.default_namespace,
    ))
}

/// Accepts `certificates` for their names and lifetimes, and leaves all else to `usual`.
#[derive(Debug)]
struct Pinned {
    certificates: Vec<Vec<u8>>,
    usual: Arc<WebPkiServerVerifier>,
}

impl Pinned {
    /// `None` unless a root names the server, and webpki would refuse it as the server's own.
    fn new(roots: &[Vec<u8>], name: &ServerName) -> Option<Self> {
        let is_pin = |der: &&Vec<u8>| {
            let is_refused = x509_parser::parse_x509_certificate(der)
                .is_ok_and(|(_, it)| it.is_ca() || it.issuer() != it.subject());
            is_refused && check_name(&der.as_slice().into(), name).is_ok()
        };
        let certificates: Vec<_> = roots.iter().filter(is_pin).cloned().collect();
        if certificates.is_empty() {
            return None;
        }
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().map(|der| der.as_slice().into()));
        let usual =
            WebPkiServerVerifier::builder_with_provider(store.into(), crate::tls::provider());
        Some(Self {
            certificates,
            usual: usual.build().ok()?,
        })
    }
}

fn check_name(certificate: &CertificateDer, name: &ServerName) -> Result<(), rustls::Error> {
    verify_server_name(&ParsedCertificate::try_from(certificate)?, name)
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if !self.certificates.iter().any(|pin| pin == leaf.as_ref()) {
            return self
                .usual
                .verify_server_cert(leaf, intermediates, name, ocsp, now);
        }
        check_name(leaf, name)?;
        let (_, parsed) =
            x509_parser::parse_x509_certificate(leaf).map_err(|_| CertificateError::BadEncoding)?;
        let now = i64::try_from(now.as_secs()).unwrap_or(i64::MAX);
        if now < parsed.validity().not_before.timestamp() {
            return Err(CertificateError::NotValidYet.into());
        }
        if now > parsed.validity().not_after.timestamp() {
            return Err(CertificateError::Expired.into());
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};

    use super::*;

    fn own_ca(name: &str) -> Vec<u8> {
        let mut params = CertificateParams::new([name.to_owned()]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_before = rcgen::date_time_ymd(2020, 1, 1);
        params.not_after = rcgen::date_time_ymd(2030, 1, 1);
        let key = KeyPair::generate().unwrap();
        params.self_signed(&key).unwrap().der().to_vec()
    }

    #[test]
    fn a_root_passes_as_the_server_only_under_its_own_name_and_within_its_life() {
        let name = |text| ServerName::try_from(text).unwrap();
        let roots = [own_ca("api.test")];
        assert!(Pinned::new(&roots, &name("other.test")).is_none());
        let pinned = Pinned::new(&roots, &name("api.test")).unwrap();
        let accepts = |leaf: &[u8], host, year: u64| {
            let now = UnixTime::since_unix_epoch(Duration::from_secs((year - 1970) * 31_557_600));
            pinned
                .verify_server_cert(&leaf.into(), &[], &name(host), &[], now)
                .is_ok()
        };
        assert!(accepts(&roots[0], "api.test", 2025));
        assert!(!accepts(&roots[0], "other.test", 2025));
        assert!(!accepts(&roots[0], "api.test", 2019));
        assert!(!accepts(&roots[0], "api.test", 2031));
        assert!(!accepts(&own_ca("api.test"), "api.test", 2025));
    }
}
