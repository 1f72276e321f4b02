//! A copy-on-write view of all the machine's files, whose changes are held in memory.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::NixPath;
use nix::mount::{MntFlags, umount2};

use super::overlay_plan::{Source, mount_points, plan};
use super::parts::{Files, entries, under, walk};
use crate::Settings;
use crate::namespaces::{bind, mount_new};

/// The most that one trial may write.
const MAX_WRITTEN: &str = "size=4g";
/// Each trial's processes are numbered from here, since programs put their id into names and random seeds.
const LAST_PID: &str = "999";

pub struct Overlays {
    scratch: PathBuf,
    /// What is mounted where, each after any that it lies in.
    mounts: Vec<(PathBuf, Source)>,
    /// What the root holds at first: each path, with its target if it is a link.
    in_root: Vec<(PathBuf, Option<PathBuf>)>,
    /// Overlays mark deleted folders with attributes, of which a user namespace can set only the user's.
    /// Those cannot mark a renamed folder.
    options: &'static str,
}

#[expect(unsafe_code, reason = "no wrapper has `mount_setattr`, which alone keeps a mount's other flags")]
fn make_read_only(path: &Path) -> nix::Result<()> {
    let change =
        libc::mount_attr { attr_set: libc::MOUNT_ATTR_RDONLY, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let (call, size) = (libc::SYS_mount_setattr, size_of_val(&change));
    // SAFETY: Both pointers are valid for the whole call.
    let result = path.with_nix_path(|path| unsafe {
        libc::syscall(call, libc::AT_FDCWD, path.as_ptr(), libc::AT_RECURSIVE, &raw const change, size)
    })?;
    nix::errno::Errno::result(result).map(drop)
}

impl Overlays {
    pub fn new(settings: &Settings, scratch: &Path) -> Result<Self> {
        let mount_points = mount_points()?;
        mount_new("tmpfs", scratch, MAX_WRITTEN).context("the system refuses a tmpfs")?;
        let root = scratch.join("root");
        fs::create_dir(&root)?;
        let mounts = plan(settings, scratch, mount_points, &root)?;
        let in_root = entries(&root).into_iter().map(|path| (path.clone(), path.read_link().ok())).collect();
        let is_privileged = fs::read_to_string("/proc/self/uid_map")?.contains(&u32::MAX.to_string());
        let options = if is_privileged { ",redirect_dir=on" } else { ",userxattr" };
        let mut overlays = Self { scratch: scratch.into(), mounts, in_root, options };
        (0..overlays.mounts.len()).try_for_each(|index| overlays.mount(index))?;
        overlays.reset()?;
        Ok(overlays)
    }

    pub fn root(&self) -> PathBuf {
        self.scratch.join("root")
    }

    /// Returns the folder that holds the changes to one overlay.
    fn upper(&self, index: usize) -> PathBuf {
        self.scratch.join(format!("changes-{index}/upper"))
    }

    fn mount_overlay(&self, index: usize, lower: &Path, place: &Path) -> Result<()> {
        let upper = self.upper(index);
        let work = upper.with_file_name("work");
        for folder in [&upper, &work] {
            let _ = fs::remove_dir_all(folder);
            fs::create_dir_all(folder)?;
        }
        let real = self.mounts[index].0.metadata()?;
        fs::set_permissions(&upper, real.permissions())?;
        let _ = std::os::unix::fs::chown(&upper, Some(real.uid()), Some(real.gid()));
        // The options have no way to quote a path, so each folder is named by a descriptor.
        let open = |folder: &Path| File::options().read(true).custom_flags(libc::O_PATH).open(folder);
        let folders = [open(lower)?, open(&upper)?, open(&work)?];
        let [lower, upper, work] =
            folders.each_ref().map(|folder| format!("/proc/self/fd/{}", folder.as_raw_fd()));
        Ok(mount_new(
            "overlay",
            place,
            &format!("lowerdir={lower},upperdir={upper},workdir={work}{}", self.options),
        )?)
    }

    fn mount(&self, index: usize) -> Result<()> {
        let (path, source) = &self.mounts[index];
        let place = &under(&self.root(), path);
        let read_only = |from: &Path| bind(from, place).and_then(|()| make_read_only(place));
        let mounted = match source {
            // Some file systems take no overlay, and a folder may be unreadable or gone. Then it is left empty.
            Source::Overlay(lower) => match self.mount_overlay(index, lower, place) {
                Err(_) if bind(lower, place).is_ok() => make_read_only(place),
                _ => Ok(()),
            },
            Source::ReadOnly(from) if from.exists() => read_only(from),
            Source::Real if path.exists() => bind(path, place),
            Source::ReadOnly(_) | Source::Real => Ok(()),
            Source::New("proc", _) => mount_new("proc", place, "").and_then(|()| make_read_only(place)),
            Source::New(kind, options) => mount_new(kind, place, options),
        };
        mounted.with_context(|| format!("cannot mount {} for the agent", path.display()))
    }

    fn reset_root(&self) -> std::io::Result<()> {
        for path in entries(&self.root()) {
            if !self.in_root.contains(&(path.clone(), path.read_link().ok())) {
                fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path))?;
            }
        }
        for (path, target) in &self.in_root {
            if let Some(target) = target.as_ref().filter(|_| !path.is_symlink()) {
                symlink(target, path)?;
            }
        }
        Ok(())
    }
}

impl Files for Overlays {
    /// Mounts again each overlay that has changes, and all that lies in it. The others keep their caches.
    fn reset(&mut self) -> Result<()> {
        let mut replaced: Option<&Path> = None;
        for (index, (path, _)) in self.mounts.iter().enumerate() {
            if replaced.is_none_or(|outer| !path.starts_with(outer)) {
                if entries(&self.upper(index)).is_empty() {
                    continue;
                }
                umount2(&under(&self.root(), path), MntFlags::MNT_DETACH)?;
                replaced = Some(path);
            }
            self.mount(index)?;
        }
        let _ = fs::write("/proc/sys/kernel/ns_last_pid", LAST_PID);
        Ok(self.reset_root()?)
    }

    fn written(&self) -> Vec<(PathBuf, PathBuf)> {
        let mut all = Vec::new();
        for (index, (real, _)) in self.mounts.iter().enumerate() {
            let upper = self.upper(index);
            walk(&upper, &mut |path, metadata| {
                if let Some(inside) = path.strip_prefix(&upper).ok().filter(|_| metadata.is_file()) {
                    all.push((real.join(inside), path.into()));
                }
            });
        }
        all
    }
}
