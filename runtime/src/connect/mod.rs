//! Connects to the decider. Any replica will do, since a follower passes the connection on to the
//! leader. A failure names the address and the likely cause.

mod error;
mod hedge;

use std::{
    fmt, io,
    net::IpAddr,
    pin::Pin,
    str::FromStr,
    task::{Context, Poll},
    time::Duration,
};

use anyhow::ensure;
use futures::{StreamExt, stream::FuturesUnordered};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::{
    Status,
    transport::{Channel, Endpoint},
};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

pub use self::error::{Error, Kind};
use crate::{
    flags,
    identity::Role,
    text,
    tls::{Io, Security},
};

/// Longer than a replica holds a connection while it waits for a leader, so its answer is heard.
const TIMEOUT: Duration = Duration::from_secs(8);
/// Together no longer than the default lease: a silent leader is left by the time it is replaced.
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(5);
/// For the agent of a single guest, of which there may be thousands, each ping costing the decider
/// about 0.1 ms. It still leaves a silent leader before the next one stops waiting for it.
const GUEST_PING_INTERVAL: Duration = Duration::from_secs(20);

/// `HOST[:PORT]`, optionally after `https://` or `http://`. The flags decide on TLS, not the scheme.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    scheme: &'static str,
    host: String,
    port: u16,
}

impl Address {
    pub fn localhost(port: u16) -> Self {
        Self {
            scheme: "",
            host: "localhost".to_owned(),
            port,
        }
    }

    /// The name is not looked up: its answer could change between this check and the connection.
    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    }

    pub(crate) async fn tcp(&self) -> io::Result<TcpStream> {
        let tcp = TcpStream::connect((self.host.as_str(), self.port)).await?;
        tcp.set_nodelay(true)?;
        Ok(tcp)
    }
}

/// Whether `text` is a DNS name or an IP address.
pub fn is_host(text: &str) -> bool {
    ServerName::try_from(text).is_ok()
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected HOST:PORT or https://HOST:PORT, such as localhost:7440";
        let (scheme, default_port, rest) = match text.trim().split_once("://") {
            Some(("https", rest)) => ("https://", 443, rest),
            Some(("http", rest)) => ("http://", 80, rest),
            Some(_) => return Err(EXPECTED),
            None => ("", flags::DECIDER_PORT, text.trim()),
        };
        let rest = rest.strip_suffix('/').unwrap_or(rest);
        let (host, port) = match rest.rsplit_once(':') {
            Some((host, port)) if !rest.ends_with(']') => {
                (host, port.parse().map_err(|_| EXPECTED)?)
            }
            _ => (rest, default_port),
        };
        // Without brackets, as in `$(POD_IP):7440`, the last colon of an IPv6 address starts the port.
        let host = host
            .strip_prefix('[')
            .and_then(|host| host.strip_suffix(']'))
            .unwrap_or(host);
        if port == 0 || !is_host(host) {
            return Err(EXPECTED);
        }
        Ok(Self {
            scheme,
            host: host.to_ascii_lowercase(),
            port,
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { scheme, host, port } = self;
        if host.contains(':') {
            write!(f, "{scheme}[{host}]:{port}")
        } else {
            write!(f, "{scheme}{host}:{port}")
        }
    }
}

/// One connection, over which the decider has answered. It does not reconnect.
#[derive(Clone)]
pub struct Connection {
    pub channel: Channel,
    /// Where it leads, for people.
    pub address: String,
    /// Cancelled when the connection ends.
    pub closed: CancellationToken,
}

/// Refuses plaintext to anything but loopback.
pub fn check(addresses: &[Address], security: &Security) -> anyhow::Result<()> {
    ensure!(
        !addresses.is_empty(),
        "no decider is given; pass its address with --decider"
    );
    if !matches!(security, Security::Plaintext) {
        return Ok(());
    }
    for address in addresses {
        ensure!(
            address.is_loopback(),
            "--plaintext is refused to {address}, which is not loopback; use --tls-dir"
        );
        ensure!(
            address.scheme != "https://",
            "--plaintext does not go with {address}; use --tls-dir, or leave out https://"
        );
    }
    Ok(())
}

/// A way to one replica of the decider, or to any behind an address.
pub trait Route: fmt::Display {
    /// What TLS and HTTP/2 call the far end.
    fn authority(&self) -> Address;

    fn dial(
        &self,
    ) -> impl Future<Output = io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static>> + Send;
}

impl Route for Address {
    fn authority(&self) -> Address {
        self.clone()
    }

    async fn dial(&self) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        hedge::first_to_end(|| self.tcp()).await
    }
}

/// Tries all the addresses at once, and takes the first on which the decider answers.
pub async fn open(addresses: &[Address], security: &Security) -> anyhow::Result<Connection> {
    check(addresses, security)?;
    Ok(open_any(addresses, security).await?)
}

/// Like [`open`], for routes that the caller has checked.
pub async fn open_any<R: Route>(routes: &[R], security: &Security) -> Result<Connection, Error> {
    let attempt = async |(index, route): (usize, &R)| {
        let (kind, cause) = match tokio::time::timeout(TIMEOUT, open_one(route, security)).await {
            Ok(Ok(connection)) => return Ok(connection),
            Ok(Err(error)) => error::likely_cause(error.as_ref(), security),
            Err(_) => (
                Kind::NoAnswer,
                format!("no answer in {TIMEOUT:?}; check the address and any firewall"),
            ),
        };
        Err((index, kind, format!("{route}: {cause}")))
    };
    let mut attempts = FuturesUnordered::new();
    for indexed in routes.iter().enumerate() {
        attempts.push(attempt(indexed));
    }
    let mut failures = Vec::new();
    while let Some(result) = attempts.next().await {
        match result {
            Ok(connection) => return Ok(connection),
            Err(failure) => failures.push(failure),
        }
    }
    failures.sort();
    let kind = failures.iter().map(|(_, kind, _)| *kind).max();
    let causes: Vec<_> = failures.into_iter().map(|(.., cause)| cause).collect();
    Err(Error {
        kind: kind.unwrap_or(Kind::NoAnswer),
        causes: causes.join("; nor at "),
    })
}

async fn open_one(route: &impl Route, security: &Security) -> anyhow::Result<Connection> {
    let address = route.authority();
    let stream = route.dial().await?;
    let io: Box<dyn Io> = match security {
        Security::Plaintext => Box::new(stream),
        Security::Tls(credentials) => {
            let connector = TlsConnector::from(credentials.current().client.clone());
            let mut tls = connector
                .connect(ServerName::try_from(address.host.clone())?, stream)
                .await?;
            // In TLS 1.3 the verdict on our certificate comes after our handshake has ended. Wait
            // for the server's first bytes here, where an alert still says what it is.
            tokio::io::AsyncBufReadExt::fill_buf(&mut tls).await?;
            Box::new(tls)
        }
    };
    let closed = CancellationToken::new();
    let mut io = Some(TokioIo::new(Watched {
        io,
        _closed: closed.clone().drop_guard(),
    }));
    let once = tower::service_fn(move |_| {
        std::future::ready(
            io.take()
                .ok_or_else(|| io::Error::other("the connection has ended")),
        )
    });
    // With an https URI, tonic would add TLS of its own.
    let uri = |scheme| {
        Address {
            scheme,
            ..address.clone()
        }
        .to_string()
    };
    let scheme = if matches!(security, Security::Plaintext) {
        "http://"
    } else {
        "https://"
    };
    let ping_interval = match security.certificate().map(|own| own.identity.role()) {
        Some(Role::Guest) => GUEST_PING_INTERVAL,
        _ => PING_INTERVAL,
    };
    let channel = Endpoint::from_shared(uri("http://"))?
        .origin(uri(scheme).parse()?)
        .http2_keep_alive_interval(ping_interval)
        .keep_alive_timeout(PING_TIMEOUT)
        .keep_alive_while_idle(true)
        .connect_with_connector(once)
        .await?;
    HealthClient::new(channel.clone())
        .check(HealthCheckRequest::default())
        .await?;
    Ok(Connection {
        channel,
        address: route.to_string(),
        closed,
    })
}

/// A failed call as one safe line for people.
pub fn describe(status: &Status) -> String {
    match text::causes(status).skip(1).last() {
        Some(cause) => text::line(&format!("the connection to the decider failed: {cause}")),
        None if status.message().is_empty() => status.code().description().to_owned(),
        None => text::line(status.message()),
    }
}

/// Tells when HTTP/2 lets go of the connection, which tonic's channel does not.
struct Watched {
    io: Box<dyn Io>,
    _closed: DropGuard,
}

impl AsyncRead for Watched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buf: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buf)
    }
}

impl AsyncWrite for Watched {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn addresses_are_read_as_people_write_them() {
        for (text, expected) in [
            ("Decider", "decider:7440"),
            ("https://decider.example/", "https://decider.example:443"),
            ("http://[::1]:9", "http://[::1]:9"),
            ("fd00::7:7440", "[fd00::7]:7440"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), expected);
        }
        for wrong in [
            "",
            "ftp://a",
            "a:0",
            "a:b",
            "a:1/path",
            "localhost:1@a",
            "a b",
        ] {
            assert!(wrong.parse::<Address>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn plaintext_goes_to_loopback_only() {
        let allowed = |text: &str| check(&[text.parse().unwrap()], &Security::Plaintext).is_ok();
        assert!(
            ["localhost", "http://127.0.0.2:1", "[::1]:1"]
                .into_iter()
                .all(allowed)
        );
        let others = [
            "192.0.2.1",
            "localhost.example",
            "0.0.0.0",
            "https://localhost",
        ];
        assert!(!others.into_iter().any(allowed));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_address_reads_back_as_it_is_shown(
            text in r"(https?://)?([a-b1.]{0,6}|\[?[0-1:]{0,6}\]?|.)(:[0-9]{0,6})?/?",
        ) {
            if let Ok(address) = text.parse::<Address>() {
                prop_assert_eq!(address.to_string().parse(), Ok(address));
            }
        }
    }
}
