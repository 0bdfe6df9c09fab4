//! Where certificates come from, and how they are replaced.

use anyhow::{Context, Result, ensure};
use decant_proto::v1::{RenewRequest, agent_service_client::AgentServiceClient};
use decant_runtime::{
    connect::{self, Connection},
    pki::{self, Bundle},
    tls::{Credentials, Security},
};
use decant_tests::{
    cluster::unique,
    eventually,
    harness::{Install, Service},
    kind,
    kubevirt::{Infra, Pool},
    process::{Output, scratch},
    run, secs,
};
use jiff::Timestamp;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SanType};
use serde_json::json;

use crate::identities::lone_decider;

/// The chart has the decider keep a certificate here.
const ISSUED: &str = "decant-actuator-guest-tls";
const EXPIRY: &str = "decant_certificate_expiry_timestamp_seconds ";

pub async fn connect(bundle: Bundle, decider: &Service) -> Result<Connection> {
    let address = decider
        .addr()
        .to_string()
        .parse()
        .map_err(anyhow::Error::msg)?;
    connect::open(
        &[address],
        &Security::Tls(Credentials::from_bundle(bundle)?),
    )
    .await
}

async fn stored(install: &Install, secret: &str) -> Result<Bundle> {
    let secret = install
        .management
        .get(kind::SECRET, &install.namespace, secret)
        .await?;
    Bundle::from_secret(&serde_json::from_value(secret)?)
}

/// Waits until the Secret holds a bundle that passes `check` and that the decider accepts.
async fn working(
    install: &Install,
    decider: &Service,
    secret: &str,
    check: impl Fn(&Bundle) -> bool,
) -> Result<Bundle> {
    eventually("the Secret holds a working certificate", async || {
        let bundle = stored(install, secret).await?;
        ensure!(check(&bundle), "it is the same as before");
        connect(bundle.clone(), decider).await.map(|_| bundle)
    })
    .await
}

#[test]
fn a_first_install_makes_its_ca_and_keeps_every_certificate_fresh() {
    run(async {
        let install = Install::new(&*Infra::shared().await?, &unique("decant-")).await?;
        let forget_ca = async || {
            install
                .management
                .delete(kind::SECRET, &install.namespace, pki::CA_SECRET)
                .await
        };
        forget_ca().await?;
        let args = ["--certificate-lifetime=10s"];
        let mut decider = install.decider().await?.args(args).start()?;
        decider.ready().await?;
        let own_expiry = decider.metric(EXPIRY).await?;

        let first = working(&install, &decider, ISSUED, |_| true).await?;
        assert_eq!(first.certificate()?.identity.to_string(), "guests/*/*");
        let second = working(&install, &decider, ISSUED, |bundle| {
            bundle.cert != first.cert
        })
        .await?;
        assert_eq!(second.ca, first.ca);
        eventually("the decider has renewed its own", async || {
            ensure!(decider.metric(EXPIRY).await? > own_expiry);
            Ok(())
        })
        .await?;

        forget_ca().await?;
        working(&install, &decider, ISSUED, |bundle| bundle.ca != first.ca)
            .await
            .map(drop)
    });
}

#[test]
fn all_who_race_to_make_the_ca_get_the_same_one() {
    run(async {
        let (infra, namespace) = (Infra::shared().await?, unique("decant-"));
        infra.add_namespace(&namespace).await?;
        let client = infra.client();
        let all =
            futures::future::try_join_all((0..4).map(|_| pki::load_or_create(&client, &namespace)))
                .await?;
        assert!(all.iter().all(|authority| *authority == all[0]));

        infra
            .patch(
                kind::SECRET,
                &namespace,
                pki::CA_SECRET,
                json!({"stringData": {"tls.key": "x"}}),
            )
            .await?;
        let error = pki::load_or_create(&client, &namespace)
            .await
            .err()
            .context("it was replaced")?;
        assert!(error.to_string().contains("damaged"), "{error}");
        Ok(())
    });
}

#[test]
fn an_agent_renews_its_certificate_for_the_same_time_and_saves_it_in_its_secret() {
    run(async {
        let (install, decider) = lone_decider(&[]).await?;
        let pool = Pool::new(&Infra::shared().await?, 1).await?;
        let authority =
            pki::load_or_create(&install.management.client(), &install.namespace).await?;
        let old = authority.issue(
            &"infra/i".parse()?,
            &[],
            secs(10_000),
            Timestamp::now() - secs(9000),
        )?;
        let mounted = scratch()?;
        old.write_dir(mounted.path())?;
        let secret = serde_json::to_value(old.to_secret(&install.namespace, "remote"))?;
        install
            .management
            .create(kind::SECRET, &install.namespace, secret)
            .await?;

        let kubeconfig = pool
            .infra
            .audited_kubeconfig(&install.namespace, "remote")
            .await?;
        let launch = install
            .infra_actuator("i", &pool, decider.addr())
            .await?
            .flag("--kubeconfig", kubeconfig);
        let _agent = launch
            .flag("--tls-dir", mounted.path())
            .flag("--tls-secret", format!("{}/remote", install.namespace))
            .start()?;
        let renewed = working(&install, &decider, "remote", |bundle| {
            bundle.cert != old.cert
        })
        .await?
        .certificate()?;
        assert_eq!(renewed.identity, old.certificate()?.identity);
        assert_eq!(renewed.aged(0.0) + secs(10_000), renewed.not_after);
        Ok(())
    });
}

#[test]
fn grpcurl_accepts_the_decider_as_localhost_and_under_its_dns_names_only() {
    run(async {
        let (install, decider) = lone_decider(&["--dns-name=decant.example"]).await?;
        for (name, accepted) in [
            ("localhost", true),
            ("decant.example", true),
            ("other.example", false),
        ] {
            let mut grpcurl = install.grpcurl()?;
            let output =
                Output::of(grpcurl.args(["-authority", name, &decider.addr().to_string(), "list"]))
                    .await?;
            assert_eq!(
                output.stdout.contains("decant.v1.DeciderService"),
                accepted,
                "{name}: {output:?}"
            );
        }
        Ok(())
    });
}

/// A root and an intermediate CA of someone else's, which issue files laid out as cert-manager's are.
struct OtherPki([CertifiedIssuer<'static, KeyPair>; 2]);

impl OtherPki {
    fn new() -> Result<Self> {
        let params = || {
            let mut params = CertificateParams::default();
            params
                .distinguished_name
                .push(DnType::CommonName, unique("ca-"));
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            params
        };
        let root = CertifiedIssuer::self_signed(params(), KeyPair::generate()?)?;
        let intermediate = CertifiedIssuer::signed_by(params(), KeyPair::generate()?, &root)?;
        Ok(Self([root, intermediate]))
    }

    fn issue(&self, uri: &str) -> Result<Bundle> {
        let ([root, intermediate], mut params) = (&self.0, CertificateParams::default());
        params.subject_alt_names = vec![SanType::URI(uri.try_into()?)];
        let key = KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256)?;
        let cert = params.signed_by(&key, intermediate)?.pem() + &intermediate.pem();
        Ok(Bundle {
            cert,
            key: key.serialize_pem(),
            ca: root.pem(),
        })
    }
}

#[test]
fn certificates_from_another_pki_work_and_are_swapped_without_a_restart() {
    run(async {
        let (old, new, dir) = (OtherPki::new()?, OtherPki::new()?, scratch()?);
        old.issue("spiffe://decant/decider")?
            .write_dir(dir.path())?;
        let (_install, decider) =
            lone_decider(&[&format!("--tls-dir={}", dir.path().display())]).await?;
        let viewer = old.issue("spiffe://decant/viewer/v")?;
        let connection =
            eventually("it leads", async || connect(viewer.clone(), &decider).await).await?;
        let csr = pki::signing_request(&viewer.key)?;
        let refusal = AgentServiceClient::new(connection.channel)
            .renew(RenewRequest { csr })
            .await;
        assert_eq!(refusal.unwrap_err().code(), tonic::Code::FailedPrecondition);

        // The same CA's certificate for some other workload.
        let stranger = old.issue("spiffe://cluster.local/ns/a/sa/b")?;
        stranger.write_dir(&dir.path().join("stranger"))?;
        let mut grpcurl = decant_tests::tools::Tool::Grpcurl.command()?;
        grpcurl.current_dir(dir.path().join("stranger")).args([
            "-insecure",
            "-cert=tls.crt",
            "-key=tls.key",
        ]);
        let output = Output::of(grpcurl.args([&decider.addr().to_string(), "list"])).await?;
        assert!(output.stderr.contains("exactly one URI SAN"), "{output:?}");

        new.issue("spiffe://decant/decider")?
            .write_dir(dir.path())?;
        connect(new.issue("spiffe://decant/viewer/v")?, &decider).await?;
        assert!(
            connect(
                Bundle {
                    ca: new.0[0].pem(),
                    ..viewer
                },
                &decider
            )
            .await
            .is_err()
        );
        Ok(())
    });
}
