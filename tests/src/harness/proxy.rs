//! A TCP proxy on loopback that breaks a link on demand.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::Result;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
};
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Open,
    Cut,
    BlackHole,
}

#[derive(Clone, Copy)]
struct Link {
    target: SocketAddr,
    mode: Mode,
    /// A connection ends when this moves, even if it never saw the cut itself.
    cuts: u32,
}

pub struct Proxy {
    pub addr: SocketAddr,
    link: watch::Sender<Link>,
    _accept: AbortOnDropHandle<()>,
}

impl Proxy {
    pub async fn to(target: SocketAddr) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let addr = listener.local_addr()?;
        let (link, watched) = watch::channel(Link {
            target,
            mode: Mode::Open,
            cuts: 0,
        });
        let accept = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, watched.clone()));
            }
        });
        Ok(Self {
            addr,
            link,
            _accept: AbortOnDropHandle::new(accept),
        })
    }

    /// Closes every connection, and each new one at once.
    pub fn cut(&self) {
        self.link
            .send_modify(|link| (link.mode, link.cuts) = (Mode::Cut, link.cuts + 1));
    }

    /// Keeps connections open and passes nothing. What was sent meanwhile arrives after `restore`.
    pub fn black_hole(&self) {
        self.link.send_modify(|link| link.mode = Mode::BlackHole);
    }

    pub fn restore(&self) {
        self.link.send_modify(|link| link.mode = Mode::Open);
    }

    /// Sends new connections elsewhere.
    pub fn retarget(&self, target: SocketAddr) {
        self.link.send_modify(|link| link.target = target);
    }

    /// Copies a kubeconfig for the proxy's target, so that it goes through the proxy.
    pub fn kubeconfig(&self, direct: &Path) -> Result<PathBuf> {
        let target = self.link.borrow().target.to_string();
        let copy = direct.with_extension(self.addr.port().to_string());
        let text = std::fs::read_to_string(direct)?;
        std::fs::write(&copy, text.replace(&target, &self.addr.to_string()))?;
        Ok(copy)
    }
}

async fn relay(mut client: TcpStream, mut link: watch::Receiver<Link>) -> Result<()> {
    let first = *link.borrow_and_update();
    let copy = async {
        let mut server = TcpStream::connect(first.target).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        tokio::io::copy_bidirectional(&mut client, &mut server).await
    };
    let mut copy = std::pin::pin!(copy);
    loop {
        let now = *link.borrow_and_update();
        if now.mode == Mode::Cut || now.cuts != first.cuts {
            return Ok(());
        }
        tokio::select! {
            biased;
            changed = link.changed() => changed?,
            ended = &mut copy, if now.mode == Mode::Open => return Ok(ended.map(drop)?),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        time::timeout,
    };

    use super::*;

    #[test]
    fn a_black_hole_delays_and_a_cut_closes() {
        crate::run(async {
            let listener = TcpListener::bind("127.0.0.1:0").await?;
            let proxy = Proxy::to(listener.local_addr()?).await?;
            let mut client = TcpStream::connect(proxy.addr).await?;
            let (mut server, _) = listener.accept().await?;
            proxy.black_hole();
            client.write_u8(7).await?;
            assert!(
                timeout(Duration::from_millis(200), server.read_u8())
                    .await
                    .is_err()
            );
            proxy.restore();
            assert_eq!(server.read_u8().await?, 7);
            proxy.cut();
            assert!(client.read_u8().await.is_err());
            Ok(())
        });
    }
}
