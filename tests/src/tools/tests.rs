use axum::{
    Router,
    http::{StatusCode, Uri},
};
use tempfile::TempDir;

use super::*;

/// A finder whose downloads come from a loopback server of the folder `site`.
struct Fixture {
    finder: Finder,
    root: TempDir,
    _server: tokio::runtime::Runtime,
}

impl Fixture {
    fn new() -> Result<Self> {
        let root = TempDir::new()?;
        let site = root.path().join("site");
        let server = tokio::runtime::Runtime::new()?;
        let listener = server.block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))?;
        let finder = Finder {
            folders: vec![root.path().join("named"), root.path().join("path")],
            cache: root.path().join("cache"),
            origin: format!("http://{}/", listener.local_addr()?),
        };
        let files = Router::new().fallback(async move |uri: Uri| {
            fs::read(site.join(&uri.path()[1..])).map_err(|_| StatusCode::NOT_FOUND)
        });
        server.spawn(axum::serve(listener, files).into_future());
        Ok(Self {
            finder,
            root,
            _server: server,
        })
    }

    fn write(&self, path: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.root.path().join(path);
        fs::create_dir_all(path.parent().unwrap())?;
        fs::write(&path, content)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755))?;
        Ok(path)
    }

    fn publish(&self, tool: Tool, file: &[u8], checksums: &str) -> Result<()> {
        let release = tool.release().unwrap();
        self.write(&format!("site/{}/{}", release.folder, release.file), file)?;
        self.write(
            &format!("site/{}/{}", release.folder, release.checksums),
            checksums,
        )?;
        Ok(())
    }
}

#[test]
fn the_named_folder_wins_over_the_path() -> Result<()> {
    let f = Fixture::new()?;
    let on_path = f.write("path/etcd", "")?;
    assert_eq!(f.finder.find(Tool::Etcd)?, on_path);
    let named = f.write("named/etcd", "")?;
    assert_eq!(f.finder.find(Tool::Etcd)?, named);
    Ok(())
}

#[test]
fn a_download_is_verified_and_then_served_from_the_cache() -> Result<()> {
    let f = Fixture::new()?;
    f.publish(Tool::Kubectl, b"kubectl", &sha256(b"kubectl"))?;
    let path = f.finder.find(Tool::Kubectl)?;
    assert!(executable(&path));
    fs::remove_dir_all(f.root.path().join("site"))?;
    assert_eq!(fs::read(f.finder.find(Tool::Kubectl)?)?, b"kubectl");
    Ok(())
}

#[test]
fn a_program_is_taken_out_of_its_archive() -> Result<()> {
    let f = Fixture::new()?;
    let release = Tool::Etcd.release().unwrap();
    let member = release.member.unwrap();
    f.write(&member, "etcd")?;
    call(
        Command::new("tar")
            .current_dir(&f.root)
            .args(["-czf", "etcd.tgz", &member]),
    )?;
    let archive = fs::read(f.root.path().join("etcd.tgz"))?;
    let checksums = format!("0000  other.zip\n{}  {}\n", sha256(&archive), release.file);
    f.publish(Tool::Etcd, &archive, &checksums)?;
    assert_eq!(fs::read(f.finder.find(Tool::Etcd)?)?, b"etcd");
    Ok(())
}

#[test]
fn a_download_with_the_wrong_checksum_is_refused_and_not_cached() -> Result<()> {
    let f = Fixture::new()?;
    f.publish(Tool::Kubectl, b"damaged", &sha256(b"kubectl"))?;
    for _ in 0..2 {
        let error = f.finder.find(Tool::Kubectl).unwrap_err().to_string();
        assert!(error.contains("not the published"), "{error}");
    }
    Ok(())
}

#[test]
fn a_failing_conda_falls_back_to_the_download() -> Result<()> {
    let f = Fixture::new()?;
    f.write("path/micromamba", "#!/bin/sh\nexit 1\n")?;
    f.publish(Tool::Kubectl, b"kubectl", &sha256(b"kubectl"))?;
    assert_eq!(fs::read(f.finder.find(Tool::Kubectl)?)?, b"kubectl");
    Ok(())
}

#[test]
fn when_every_source_fails_the_error_says_what_to_install() -> Result<()> {
    let error = Fixture::new()?
        .finder
        .find(Tool::Etcd)
        .unwrap_err()
        .to_string();
    for part in ["etcd is missing", "DECANT_TOOLS", "micromamba", "404"] {
        assert!(error.contains(part), "{error}");
    }
    Ok(())
}
