//! Kubeconfigs and variables as people really have them. What kubectl accepts, we accept.

use std::{fs, net::SocketAddr, path::Path};

use anyhow::{Context, Result, ensure};
use decant_tests::{
    Cluster, Scenario, eventually,
    harness::{Collector, INFRA, Program},
    kubevirt::Infra,
    process::{Output, Port, scratch},
    run,
    tools::Tool,
};
use k8s_openapi::ByteString;
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

use crate::cli::shows;

/// A command that needs nothing but an API server.
const ENROL: [&str; 4] = ["enrol", "infra/a", "--secret=a", "-ndefault"];

async fn enrol_with(variables: &[(&str, &str)]) -> Result<Output> {
    let mut decant = Program::Cli.command()?;
    Output::of(decant.args(ENROL).envs(variables.iter().copied())).await
}

/// A copy of the cluster's kubeconfig, with `cluster` merged into its one cluster.
fn kubeconfig(of: &Cluster, folder: &Path, cluster: Value) -> Result<String> {
    let mut config: Value = serde_json::from_slice(&fs::read(of.kubeconfig())?)?;
    decant_tests::cluster::object::merge(&mut config["clusters"][0]["cluster"], &cluster);
    let file = folder.join(decant_tests::cluster::unique("kubeconfig-"));
    fs::write(&file, config.to_string())?;
    Ok(file.to_string_lossy().into())
}

/// An HTTP proxy for `ann:secret` that joins every CONNECT to `target`.
async fn connect_proxy(target: SocketAddr) -> Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let addr = listener.local_addr()?;
    let join = move |client: TcpStream| async move {
        let (mut client, mut head) = (BufReader::new(client), String::new());
        while client.read_line(&mut head).await? > 2 {}
        ensure!(head.contains("Basic YW5uOnNlY3JldA=="), "{head}");
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        let mut server = TcpStream::connect(target).await?;
        Ok(tokio::io::copy_bidirectional(&mut client, &mut server).await?)
    };
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(join(client));
        }
    });
    Ok(addr)
}

#[test]
fn a_missing_or_empty_file_in_the_kubeconfig_list_is_passed_over() {
    run(async {
        let (infra, folder) = (Infra::shared().await?, scratch()?);
        let [absent, empty, garbled] = ["absent", "empty", "garbled"]
            .map(|name| folder.path().join(name).to_string_lossy().into_owned());
        fs::write(&empty, "")?;
        fs::write(&garbled, "clusters: [\n  {{\n")?;
        let good = kubeconfig(&infra, folder.path(), json!({}))?;
        for (list, code, part) in [
            (format!("{absent}:{empty}::{good}:{absent}"), 0, "tls.crt"),
            (format!("{good}:{garbled}"), 1, &garbled),
            (absent.clone(), 1, &absent),
        ] {
            shows(enrol_with(&[("KUBECONFIG", &list)]).await?, code, &[part]).context(list)?;
        }
        Ok(())
    })
}

#[test]
fn an_api_server_whose_certificate_is_its_own_ca_is_trusted_as_kubectl_trusts_it() {
    run(async {
        let folder = scratch()?;
        let own_ca = |name: &str| {
            let mut params = CertificateParams::new(["api.test".to_owned()])?;
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            let key = KeyPair::generate()?;
            let (file, pem) = (folder.path().join(name), params.self_signed(&key)?.pem());
            fs::write(&file, pem.clone() + &key.serialize_pem())?;
            anyhow::Ok((file, ByteString(pem.into_bytes())))
        };
        let ((file, served), (_, other)) = (own_ca("served")?, own_ca("other")?);
        let flag = format!("--tls-sni-cert-key={0},{0}:api.test", file.display());
        let cluster = Cluster::start_with("own-ca", &[&flag]).await?;
        let proxy = format!("http://ann:secret@{}", connect_proxy(cluster.addr()).await?);
        for (ca, proxy, code) in [
            (&served, None, 0),
            (&served, Some(&proxy), 0),
            (&other, None, 1),
        ] {
            let settings = json!({"certificate-authority-data": ca, "tls-server-name": "api.test", "proxy-url": proxy});
            let file = kubeconfig(&cluster, folder.path(), settings)?;
            let mut kubectl = Tool::Kubectl.command()?;
            kubectl.args(["get", "--raw=/version", "--kubeconfig", &file]);
            shows(Output::of(&mut kubectl).await?, code, &[])?;
            shows(enrol_with(&[("KUBECONFIG", &file)]).await?, code, &[])?;
        }
        Ok(())
    })
}

#[test]
fn a_dead_proxy_is_named_without_its_password() {
    run(async {
        let (infra, folder, dead) = (Infra::shared().await?, scratch()?, Port::reserve()?);
        let direct = kubeconfig(&infra, folder.path(), json!({}))?;
        let socks = json!({"proxy-url": format!("socks5://{dead}")});
        for variables in [
            [
                ("KUBECONFIG", &*direct),
                ("HTTPS_PROXY", &format!("http://ann:secret@{dead}")),
            ],
            [
                ("KUBECONFIG", &kubeconfig(&infra, folder.path(), socks)?),
                ("HTTPS_PROXY", ""),
            ],
        ] {
            let output = enrol_with(&variables).await?;
            ensure!(!output.stderr.contains("ann:"), "{output:?}");
            shows(output, 1, &[&format!("through the proxy {dead}")])?;
        }
        Ok(())
    })
}

/// Every variable that `--help` names, and those that the libraries read.
async fn variables_of(program: Program, command: &[&str]) -> Result<Vec<String>> {
    let help = Output::of(program.command()?.args(command).arg("--help")).await?;
    let help = help.success()?;
    let words = help.split(|c: char| !c.is_ascii_uppercase() && c != '_');
    let ours: Vec<_> = words.filter(|word| word.starts_with("DECANT_")).collect();
    ensure!(ours.len() > 5, "{help}");
    let others = [
        "RUST_LOG",
        "KUBECONFIG",
        "HTTPS_PROXY",
        "HOSTNAME",
        "OTEL_SERVICE_NAME",
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL",
    ];
    Ok(ours.into_iter().chain(others).map(Into::into).collect())
}

#[test]
fn empty_variables_are_unset_and_traces_go_out_over_http() {
    run(async {
        let collector = Collector::start_http().await?;
        let mut s = Scenario::setup().guests(0).start().await?;
        s.infra_agent.kill().await?;
        let launch = s
            .install
            .infra_actuator(INFRA, &s, s.decider.addr())
            .await?;
        let variables = variables_of(Program::InfraActuator, &[]).await?;
        let launch = variables
            .iter()
            .fold(launch, |launch, name| launch.env(name, ""));
        s.infra_agent = launch
            .tracing_to(collector.addr)
            .env("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")
            .start()?;
        s.infra_agent.ready().await?;
        s.add([s.vm("web")]).await?;
        s.evict("web").await?;
        s.reaches("web", "Migrated").await?;
        eventually("its spans have arrived", async || {
            let spans = collector.spans();
            let is_its = |service: &str| service == Program::InfraActuator.name();
            ensure!(spans.iter().any(|span| is_its(&span.service)), "{spans:?}");
            Ok(())
        })
        .await?;

        let mut decant = s.install.cli(s.decider.addr())?;
        for name in variables_of(Program::Cli, &["wait"]).await? {
            decant.env(name, "");
        }
        Output::of(decant.args(["wait", &s.hosts[0]]))
            .await?
            .success()
            .map(drop)
    })
}
