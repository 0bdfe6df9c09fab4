//! Finds outside programs: in the folder named by `DECANT_TOOLS`, on `PATH`, in the cache, from
//! conda-forge (promtool: Debian), or from each project's own releases, in that order.

mod catalog;
#[cfg(test)]
mod tests;

use std::{
    env, fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};
use catalog::Release;
pub use catalog::Tool;
use sha2::{Digest, Sha256};

impl Tool {
    /// The program's path, fetching the program first if need be.
    pub fn path(self) -> Result<PathBuf> {
        Finder::from_env()?.find(self)
    }

    /// A [`crate::process::command`] for the program.
    pub fn command(self) -> Result<tokio::process::Command> {
        Ok(crate::process::command(self.path()?))
    }
}

struct Finder {
    folders: Vec<PathBuf>,
    cache: PathBuf,
    /// What goes before a release's host name.
    origin: String,
}

impl Finder {
    fn from_env() -> Result<Self> {
        let named = env::var_os("DECANT_TOOLS").map(PathBuf::from);
        if let Some(folder) = named.as_ref().filter(|folder| !folder.is_dir()) {
            bail!(
                "DECANT_TOOLS names {}, which is not a folder",
                folder.display()
            );
        }
        let path = env::var_os("PATH").unwrap_or_default();
        let cache = env::var_os("XDG_CACHE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".cache")))
            .context("no folder to cache programs in; set XDG_CACHE_HOME")?;
        Ok(Self {
            folders: named.into_iter().chain(env::split_paths(&path)).collect(),
            cache: cache.join("decant"),
            origin: "https://".into(),
        })
    }

    fn installed(&self, name: &str) -> Option<PathBuf> {
        let mut paths = self.folders.iter().map(|folder| folder.join(name));
        paths.find(|path| executable(path))
    }

    fn find(&self, tool: Tool) -> Result<PathBuf> {
        let name = tool.name();
        if let Some(path) = self.installed(name) {
            return Ok(path);
        }
        let home = self.cache.join(tool.package().replace('=', "-"));
        // It appears only once the program is whole, so an interrupted fetch is repeated.
        let cached = home.join(name);
        fs::create_dir_all(&home).with_context(|| format!("cannot create {}", home.display()))?;
        let lock = fs::File::create(home.join("lock"))?;
        lock.lock()?;
        if executable(&cached) {
            return Ok(cached);
        }
        eprintln!("Fetching {name} into {}", home.display());
        let packaged = match tool.debian_packages() {
            Some(packages) => self.unpack_from_debian(name, packages, &home, &cached),
            None => self.install_from_conda(tool, &home, &cached),
        };
        let Err(packaged) = packaged else {
            return Ok(cached);
        };
        let release = tool.release().context("none is known for this system");
        let Err(download) = release.and_then(|r| self.download(&r, &home, &cached)) else {
            return Ok(cached);
        };
        bail!(
            "{name} is missing. Install it on PATH or in the folder named by DECANT_TOOLS.\n  \
             from a package: {packaged:#}\n  from its release: {download:#}"
        )
    }

    fn install_from_conda(&self, tool: Tool, home: &Path, cached: &Path) -> Result<()> {
        let conda = ["micromamba", "mamba", "conda"]
            .into_iter()
            .find_map(|name| self.installed(name))
            .context("install micromamba, mamba or conda to have it fetched from conda-forge")?;
        let prefix = home.join("conda");
        let whole = home.join("conda-is-whole");
        if !whole.exists() {
            let _ = fs::remove_dir_all(&prefix);
            call(
                Command::new(conda)
                    .args(["create", "--yes", "--quiet", "--override-channels"])
                    .args(["--channel", "conda-forge", "--prefix"])
                    .arg(&prefix)
                    .arg(tool.package()),
            )?;
            fs::write(whole, "")?;
        }
        let program = prefix.join("bin").join(tool.name());
        ensure!(executable(&program), "the package has no {}", tool.name());
        Ok(std::os::unix::fs::symlink(program, cached)?)
    }

    /// With package lists of its own, so it needs no root and changes nothing in the system.
    fn unpack_from_debian(
        &self,
        name: &str,
        packages: &[&str],
        home: &Path,
        cached: &Path,
    ) -> Result<()> {
        let apt_get = self.installed("apt-get").context("there is no apt-get")?;
        let work = tempfile::tempdir_in(home)?;
        fs::create_dir_all(work.path().join("lists/partial"))?;
        let apt = |args: &[&str]| {
            let lists = format!("-oDir::State::Lists={}/lists", work.path().display());
            let cache = format!("-oDir::Cache={}", work.path().display());
            call(
                Command::new(&apt_get)
                    .current_dir(&work)
                    .args([lists, cache])
                    .args(args),
            )
        };
        apt(&["update"])?;
        let found = packages
            .iter()
            .any(|package| apt(&["download", package]).is_ok());
        ensure!(found, "apt-get has none of {packages:?}");
        call(
            Command::new("sh")
                .current_dir(&work)
                .args(["-c", "dpkg-deb --extract ./*.deb ."]),
        )?;
        Ok(fs::rename(work.path().join("usr/bin").join(name), cached)?)
    }

    fn download(&self, release: &Release, home: &Path, cached: &Path) -> Result<()> {
        let work = tempfile::tempdir_in(home)?;
        let fetch = |file: &str| {
            let path = work.path().join(file);
            call(
                Command::new("curl")
                    .args(["--fail", "--silent", "--show-error", "--location"])
                    .args(["--connect-timeout", "20", "--max-time", "900", "--output"])
                    .arg(&path)
                    .arg(format!("{}{}/{file}", self.origin, release.folder)),
            )
            .map(|()| path)
        };
        let checksums = fs::read_to_string(fetch(&release.checksums)?)?;
        let expected = checksum_of(&release.file, &checksums)
            .with_context(|| format!("{} does not list {}", release.checksums, release.file))?;
        let mut program = fetch(&release.file)?;
        let actual = sha256(&fs::read(&program)?);
        ensure!(
            actual == expected,
            "{} has the checksum {actual}, not the published {expected}",
            release.file
        );
        if let Some(member) = &release.member {
            let mut tar = Command::new("tar");
            call(tar.current_dir(&work).arg("-xzf").arg(&program).arg(member))?;
            program = work.path().join(member);
        }
        fs::set_permissions(&program, fs::Permissions::from_mode(0o755))?;
        Ok(fs::rename(program, cached)?)
    }
}

/// Reads `sha256sum`'s format, or a checksum alone.
fn checksum_of<'a>(file: &str, checksums: &'a str) -> Option<&'a str> {
    checksums.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        let checksum = words.next()?;
        let named = words.next().map(|name| name.trim_start_matches('*'));
        named.is_none_or(|name| name == file).then_some(checksum)
    })
}

fn sha256(bytes: &[u8]) -> String {
    crate::hex(&Sha256::digest(bytes))
}

fn executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|m| m.is_file() && m.permissions().mode() & 0o111 != 0)
}

fn call(command: &mut Command) -> Result<()> {
    let program = command.get_program().to_string_lossy().into_owned();
    let output = command
        .output()
        .with_context(|| format!("cannot run {program}"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} failed: {}", said.trim());
    Ok(())
}
