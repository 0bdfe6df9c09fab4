//! The cgroups that a run's nodes live under, with cgroup v1 or v2.
//!
//! A kubelet takes over the whole hierarchy that it sees. So each node gets a cgroup, and a cgroup
//! namespace in which that is the root.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use super::call_line;

const MOUNTS: &str = "/sys/fs/cgroup";
const PREFIX: &str = "decant-nodes-";
/// Without these the kubelet or runc refuses to start a pod.
const NEEDED: [&str; 3] = ["cpu", "memory", "pids"];

/// A line of `/proc/self/cgroup`.
#[derive(Debug, PartialEq)]
struct Hierarchy {
    /// Empty for v2.
    controllers: String,
    mount: PathBuf,
    /// Where this process may make cgroups.
    parent: PathBuf,
}

fn is_v2() -> bool {
    Path::new(MOUNTS).join("cgroup.controllers").exists()
}

fn hierarchies() -> Result<Vec<Hierarchy>> {
    let mut all = parse(&fs::read_to_string("/proc/self/cgroup")?, is_v2());
    all.retain(|hierarchy| hierarchy.mount.exists());
    ensure!(!all.is_empty(), "no cgroups are mounted at {MOUNTS}");
    Ok(all)
}

fn parse(own: &str, is_v2: bool) -> Vec<Hierarchy> {
    let hierarchy = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let mount = match (controllers, is_v2) {
            ("", true) => PathBuf::from(MOUNTS),
            (_, true) => return None,
            ("", false) => Path::new(MOUNTS).join("unified"),
            (_, false) => Path::new(MOUNTS).join(controllers.trim_start_matches("name=")),
        };
        // In v2 a cgroup that has processes, as the caller's does, gives its children no controllers.
        let parent = match is_v2 {
            true => mount.clone(),
            false => mount.join(path.trim_start_matches('/')),
        };
        Some(Hierarchy {
            controllers: controllers.into(),
            mount,
            parent,
        })
    };
    own.lines().filter_map(hierarchy).collect()
}

/// The cgroup of the run with this process ID, in every hierarchy.
pub(super) struct Run(pub u32);

impl Run {
    fn folders(&self) -> Result<Vec<PathBuf>> {
        let name = format!("{PREFIX}{}", self.0);
        Ok(hierarchies()?
            .iter()
            .map(|h| h.parent.join(&name))
            .collect())
    }

    /// Also removes what a run that was killed has left.
    pub fn create(&self) -> Result<()> {
        for hierarchy in hierarchies()? {
            for entry in fs::read_dir(&hierarchy.parent)?.flatten() {
                let name = entry.file_name().to_string_lossy().into_owned();
                let owner = name.strip_prefix(PREFIX);
                if owner.is_some_and(|pid| !Path::new("/proc").join(pid).exists()) {
                    let _ = remove_tree(&entry.path());
                }
            }
        }
        for folder in self.folders()? {
            create(&folder)?;
            if is_v2() {
                delegate(&folder)?;
            }
        }
        Ok(())
    }

    /// Moves this process into a new cgroup beneath the run's.
    pub fn join(&self, name: &str) -> Result<()> {
        for folder in self.folders()? {
            create(&folder.join(name))?;
            fs::write(folder.join(name).join("cgroup.procs"), "0")?;
        }
        Ok(())
    }

    /// Fails while a process is left in one.
    pub fn remove(&self) -> Result<()> {
        self.folders()?.iter().try_for_each(|it| remove_tree(it))
    }
}

fn create(folder: &Path) -> Result<()> {
    fs::create_dir(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    // A new v1 cpuset is empty, and takes no process.
    for file in ["cpuset.cpus", "cpuset.mems"].map(|name| folder.join(name)) {
        if !is_v2() && file.exists() {
            let inherited = folder.join("..").join(file.file_name().unwrap_or_default());
            fs::write(&file, fs::read(inherited)?)?;
        }
    }
    Ok(())
}

/// Gives the children of a v2 cgroup every controller that it has.
fn delegate(folder: &Path) -> Result<()> {
    let has = fs::read_to_string(folder.join("cgroup.controllers"))?;
    let has: Vec<_> = has.split_whitespace().collect();
    ensure!(
        NEEDED.iter().all(|needed| has.contains(needed)),
        "a kubelet needs the controllers {NEEDED:?}, and {MOUNTS}/cgroup.subtree_control has {has:?}"
    );
    let all: Vec<_> = has.iter().map(|name| format!("+{name}")).collect();
    Ok(fs::write(
        folder.join("cgroup.subtree_control"),
        all.join(" "),
    )?)
}

fn remove_tree(folder: &Path) -> Result<()> {
    let Ok(entries) = fs::read_dir(folder) else {
        return Ok(());
    };
    for entry in entries.flatten() {
        if entry.file_type()?.is_dir() {
            remove_tree(&entry.path())?;
        }
    }
    fs::remove_dir(folder).with_context(|| format!("cannot remove {}", folder.display()))
}

/// In a node: a read-only `/sys`, with cgroup mounts whose root is the node's own cgroup. It mounts
/// only hierarchies that the machine has, since mounting another would create it.
pub(super) fn mount_own() -> Result<()> {
    let (hierarchies, is_v2) = (hierarchies()?, is_v2());
    call_line("umount --recursive --lazy /sys")?;
    call_line("mount -t sysfs -o ro sysfs /sys")?;
    if is_v2 {
        call_line(&format!("mount -t cgroup2 cgroup2 {MOUNTS}"))?;
        let daemons = Path::new(MOUNTS).join("init.scope");
        fs::create_dir(&daemons)?;
        fs::write(daemons.join("cgroup.procs"), "0")?;
        return delegate(Path::new(MOUNTS));
    }
    call_line(&format!("mount -t tmpfs -o mode=755 tmpfs {MOUNTS}"))?;
    for Hierarchy {
        controllers, mount, ..
    } in hierarchies
    {
        fs::create_dir(&mount)?;
        let kind = match &*controllers {
            "" => "cgroup2".to_owned(),
            named if named.starts_with("name=") => format!("cgroup -o none,{named}"),
            _ => format!("cgroup -o {controllers}"),
        };
        call_line(&format!("mount -t {kind} cgroup {}", mount.display()))?;
        if controllers.contains(',') {
            for controller in controllers.split(',') {
                std::os::unix::fs::symlink(&mount, Path::new(MOUNTS).join(controller))?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cgroups_are_made_under_the_callers_in_v1_and_under_the_root_in_v2() {
        let parents = |own, is_v2| -> Vec<_> {
            let all = parse(own, is_v2).into_iter();
            all.map(|hierarchy| hierarchy.parent).collect()
        };
        assert_eq!(
            parents("0::/user.slice/session-1.scope\n", true),
            [Path::new(MOUNTS)]
        );
        assert_eq!(
            parents("3:cpu,cpuacct:/a\n1:name=systemd:/b:c\n0::/\n", false),
            ["cpu,cpuacct/a", "systemd/b:c", "unified"].map(|it| Path::new(MOUNTS).join(it))
        );
    }
}
