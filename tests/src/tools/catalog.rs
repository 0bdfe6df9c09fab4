//! The outside programs that the tests and checks run, and where each one is published.

const KUBERNETES: &str = "1.34.3";
const ETCD: &str = "3.5.21";
const HELM: &str = "4.2.0";
const BUF: &str = "1.66.0";
const GRPCURL: &str = "1.9.3";
const ACTIONLINT: &str = "1.7.12";
const COREDNS: &str = "1.8.4";
const PROMETHEUS: &str = "2.53.0";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Tool {
    Etcd,
    KubeApiserver,
    KubeControllerManager,
    KubeScheduler,
    Kubectl,
    Helm,
    Buf,
    Grpcurl,
    Promtool,
    Shellcheck,
    Actionlint,
    Kubelet,
    KubeProxy,
    Coredns,
}

/// A project's own download for Linux. `folder` is a URL without its scheme.
pub(super) struct Release {
    pub folder: String,
    pub file: String,
    pub checksums: String,
    /// The program's path inside `file`, if that is an archive.
    pub member: Option<String>,
}

impl Tool {
    /// What `make test-nodes` runs.
    pub const FOR_NODES: [Self; 9] = [
        Self::Etcd,
        Self::KubeApiserver,
        Self::KubeControllerManager,
        Self::KubeScheduler,
        Self::Kubectl,
        Self::Helm,
        Self::Kubelet,
        Self::KubeProxy,
        Self::Coredns,
    ];

    pub fn is_only_for_nodes(self) -> bool {
        matches!(self, Self::Kubelet | Self::KubeProxy | Self::Coredns)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Etcd => "etcd",
            Self::KubeApiserver => "kube-apiserver",
            Self::KubeControllerManager => "kube-controller-manager",
            Self::KubeScheduler => "kube-scheduler",
            Self::Kubectl => "kubectl",
            Self::Helm => "helm",
            Self::Buf => "buf",
            Self::Grpcurl => "grpcurl",
            Self::Promtool => "promtool",
            Self::Shellcheck => "shellcheck",
            Self::Actionlint => "actionlint",
            Self::Kubelet => "kubelet",
            Self::KubeProxy => "kube-proxy",
            Self::Coredns => "coredns",
        }
    }

    /// A name for its cache, and conda-forge's package where there is one.
    pub(super) fn package(self) -> String {
        match self {
            Self::KubeApiserver
            | Self::KubeControllerManager
            | Self::KubeScheduler
            | Self::Kubelet
            | Self::KubeProxy => {
                format!("kubernetes-server={KUBERNETES}")
            }
            Self::Kubectl => format!("kubernetes-client={KUBERNETES}"),
            Self::Helm => format!("kubernetes-helm={HELM}"),
            Self::Buf => format!("buf={BUF}"),
            Self::Actionlint => format!("actionlint={ACTIONLINT}"),
            Self::Coredns => format!("coredns={COREDNS}"),
            Self::Etcd | Self::Grpcurl | Self::Promtool | Self::Shellcheck => self.name().into(),
        }
    }

    /// For what conda-forge lacks: the Debian packages that hold it, in one release or another.
    pub(super) fn debian_packages(self) -> Option<&'static [&'static str]> {
        (self == Self::Promtool).then_some(&["promtool", "prometheus"])
    }

    /// `None` where the project publishes no checksums, or no build for this system.
    pub(super) fn release(self) -> Option<Release> {
        let (os, machine) = (std::env::consts::OS, std::env::consts::ARCH);
        let arch = match (os, machine) {
            ("linux", "x86_64") => "amd64",
            ("linux", "aarch64") => "arm64",
            _ => return None,
        };
        let name = self.name();
        let github = |repo, version| format!("github.com/{repo}/releases/download/v{version}");
        let archive = |folder, stem: String, checksums, member| Release {
            folder,
            file: format!("{stem}.tar.gz"),
            checksums,
            member: Some(member),
        };
        Some(match self {
            Self::KubeApiserver
            | Self::KubeControllerManager
            | Self::KubeScheduler
            | Self::Kubelet
            | Self::KubeProxy
            | Self::Kubectl => Release {
                folder: format!("dl.k8s.io/release/v{KUBERNETES}/bin/linux/{arch}"),
                file: name.into(),
                checksums: format!("{name}.sha256"),
                member: None,
            },
            Self::Etcd => {
                let stem = format!("etcd-v{ETCD}-linux-{arch}");
                let member = format!("{stem}/etcd");
                archive(
                    github("etcd-io/etcd", ETCD),
                    stem,
                    "SHA256SUMS".into(),
                    member,
                )
            }
            Self::Helm => {
                let stem = format!("helm-v{HELM}-linux-{arch}");
                let checksums = format!("{stem}.tar.gz.sha256sum");
                archive(
                    "get.helm.sh".into(),
                    stem,
                    checksums,
                    format!("linux-{arch}/helm"),
                )
            }
            Self::Buf => Release {
                folder: github("bufbuild/buf", BUF),
                file: format!("buf-Linux-{machine}"),
                checksums: "sha256.txt".into(),
                member: None,
            },
            Self::Grpcurl => archive(
                github("fullstorydev/grpcurl", GRPCURL),
                format!("grpcurl_{GRPCURL}_linux_{}", arch.replace("amd64", machine)),
                format!("grpcurl_{GRPCURL}_checksums.txt"),
                name.into(),
            ),
            Self::Promtool => {
                let stem = format!("prometheus-{PROMETHEUS}.linux-{arch}");
                let member = format!("{stem}/promtool");
                let folder = github("prometheus/prometheus", PROMETHEUS);
                archive(folder, stem, "sha256sums.txt".into(), member)
            }
            Self::Actionlint => archive(
                github("rhysd/actionlint", ACTIONLINT),
                format!("actionlint_{ACTIONLINT}_linux_{arch}"),
                format!("actionlint_{ACTIONLINT}_checksums.txt"),
                name.into(),
            ),
            Self::Coredns => Release {
                folder: github("coredns/coredns", COREDNS),
                file: format!("coredns_{COREDNS}_linux_{arch}.tgz"),
                checksums: format!("coredns_{COREDNS}_linux_{arch}.tgz.sha256"),
                member: Some(name.into()),
            },
            Self::Shellcheck => return None,
        })
    }
}
