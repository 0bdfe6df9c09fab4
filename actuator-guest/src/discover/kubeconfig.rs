//! Vets a kubeconfig that a tenant may have written. Loading one as it is would run any program
//! and read any file that it names, such as our own ServiceAccount's token.

use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig},
};

/// No cause quotes the kubeconfig, which holds credentials.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refused {
    #[error("it is not a kubeconfig in YAML")]
    Unreadable,
    #[error("it names a program ({0}); put a token or a client certificate in it instead")]
    Program(&'static str),
    #[error("it names a local file ({0}); put the file's content in it instead")]
    File(&'static str),
    #[error("it lacks a current context with a server's URL and readable certificates")]
    Incomplete,
}

/// `namespace` is that of the Secret.
pub async fn load(yaml: &[u8], namespace: &str) -> Result<Config, Refused> {
    let yaml = str::from_utf8(yaml).map_err(|_| Refused::Unreadable)?;
    let kubeconfig = Kubeconfig::from_yaml(yaml).map_err(|_| Refused::Unreadable)?;
    vet(&kubeconfig)?;
    let config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await;
    qualify(config.map_err(|_| Refused::Incomplete)?, namespace)
}

fn vet(kubeconfig: &Kubeconfig) -> Result<(), Refused> {
    let users = kubeconfig
        .auth_infos
        .iter()
        .filter_map(|named| named.auth_info.as_ref());
    let clusters = kubeconfig
        .clusters
        .iter()
        .filter_map(|named| named.cluster.as_ref());
    let users = users.flat_map(|user| {
        [
            (user.exec.is_some(), Refused::Program("exec")),
            (
                user.auth_provider.is_some(),
                Refused::Program("auth-provider"),
            ),
            (user.token_file.is_some(), Refused::File("tokenFile")),
            (
                user.client_certificate.is_some(),
                Refused::File("client-certificate"),
            ),
            (user.client_key.is_some(), Refused::File("client-key")),
        ]
    });
    let clusters = clusters.map(|cluster| {
        (
            cluster.certificate_authority.is_some(),
            Refused::File("certificate-authority"),
        )
    });
    users
        .chain(clusters)
        .find(|(named, _)| *named)
        .map_or(Ok(()), |(_, refused)| Err(refused))
}

/// A bare name, such as HyperShift's `kube-apiserver`, is a Service in the Secret's namespace.
fn qualify(mut config: Config, namespace: &str) -> Result<Config, Refused> {
    let url = config.cluster_url.clone();
    let (scheme, host) = url
        .scheme_str()
        .zip(url.host())
        .ok_or(Refused::Incomplete)?;
    if !host.contains(['.', ':']) && host != "localhost" {
        let port = url
            .port()
            .map(|port| format!(":{port}"))
            .unwrap_or_default();
        let qualified = format!("{scheme}://{host}.{namespace}.svc{port}{}", url.path());
        config.cluster_url = qualified.parse().map_err(|_| Refused::Incomplete)?;
        config
            .tls_server_name
            .get_or_insert_with(|| host.to_owned());
    }
    Ok(config)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    async fn load_with(cluster: Value, user: Value) -> Result<Config, Refused> {
        let kubeconfig = json!({
            "current-context": "x",
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user}],
        });
        load(kubeconfig.to_string().as_bytes(), "tenant").await
    }

    #[tokio::test]
    async fn every_way_to_name_a_program_or_a_file_is_refused() {
        let server = || json!({"server": "https://localhost"});
        for (user, expected) in [
            (json!({"exec": {"command": "x"}}), Refused::Program("exec")),
            (
                json!({"auth-provider": {"name": "gcp"}}),
                Refused::Program("auth-provider"),
            ),
            (
                json!({"token": "t", "tokenFile": "x"}),
                Refused::File("tokenFile"),
            ),
            (
                json!({"client-certificate": "x"}),
                Refused::File("client-certificate"),
            ),
            (json!({"client-key": "x"}), Refused::File("client-key")),
        ] {
            assert_eq!(load_with(server(), user).await.err(), Some(expected));
        }
        let with_ca = json!({"server": "https://localhost", "certificate-authority": "x"});
        let refused = load_with(with_ca, json!({})).await.err();
        assert_eq!(refused, Some(Refused::File("certificate-authority")));
        assert!(load_with(server(), json!({"token": "t"})).await.is_ok());
    }

    #[tokio::test]
    async fn a_bare_host_is_a_service_in_the_secrets_namespace() {
        let url = async |server| {
            let config = load_with(json!({"server": server}), json!({}))
                .await
                .unwrap();
            (config.cluster_url.to_string(), config.tls_server_name)
        };
        let qualified = "https://kube-apiserver.tenant.svc:6443/".to_owned();
        assert_eq!(
            url("https://kube-apiserver:6443").await,
            (qualified, Some("kube-apiserver".into()))
        );
        for server in [
            "https://a.other.svc/",
            "https://[::1]:6443/",
            "https://localhost/",
        ] {
            assert_eq!(url(server).await, (server.to_owned(), None));
        }
    }

    #[tokio::test]
    async fn garbage_is_refused() {
        for garbage in [
            &b""[..],
            b"\xff",
            b"{",
            b"token",
            b"clusters: 3",
            b"a: &a [*a]",
            b"kind: Config",
        ] {
            assert!(load(garbage, "tenant").await.is_err(), "{garbage:?}");
        }
    }
}
