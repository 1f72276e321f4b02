//! A copy-on-write view of all the machine's files, whose changes are held in memory.
//!
//! An overlay cannot span other mounts. So a folder with mounts beneath it is rebuilt as a *skeleton*: its
//! files and links are copied, and each folder in it gets an overlay or a skeleton of its own.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::NixPath;
use nix::mount::{MntFlags, umount2};

use super::parts::{Files, copy_file, entries, home, under, walk};
use crate::Settings;
use crate::namespaces::{bind, mount_new};

/// The most that one trial may write.
const MAX_WRITTEN: &str = "size=4g";
/// The largest file that a skeleton copies. A larger one can only be read.
const MAX_COPIED_BYTES: u64 = 64 << 20;
const DEVICES: [&str; 7] = ["null", "zero", "full", "random", "urandom", "dri", "kfd"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];
/// Each trial's processes are numbered from here, since programs put their id into names and random seeds.
const LAST_PID: &str = "999";

enum Source {
    /// An overlay over this folder.
    Overlay(PathBuf),
    /// This file or folder, which can only be read.
    ReadOnly(PathBuf),
    /// The real file or folder.
    Real,
    /// A new file system of this kind, with its options.
    New(&'static str, &'static str),
}

pub struct Overlays {
    scratch: PathBuf,
    /// What is mounted where, each after any that it lies in.
    mounts: Vec<(PathBuf, Source)>,
    /// What the root holds at first: each path, with its target if it is a link.
    in_root: Vec<(PathBuf, Option<PathBuf>)>,
    /// Overlays mark deleted folders with attributes, of which a user namespace can set only the user's.
    options: &'static str,
}

/// Returns a path in `/proc/self/mountinfo` as it is without its octal escapes.
fn unescape(path: &str) -> PathBuf {
    let pairs = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    pairs.iter().fold(path.to_owned(), |path, (escape, plain)| path.replace(escape, plain)).into()
}

/// Lists the Unix sockets on disk that something listens on.
fn listening_sockets() -> Vec<PathBuf> {
    let table = fs::read_to_string("/proc/net/unix").unwrap_or_default();
    let paths = table.lines().filter_map(|line| Path::new(&line[line.find(" /")? + 1..]).canonicalize().ok());
    let mut paths =
        Vec::from_iter(paths.filter(|path| path.metadata().is_ok_and(|it| it.file_type().is_socket())));
    paths.sort();
    paths.dedup();
    paths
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

/// Makes an empty file or folder, of the same kind as `real`, on which that can be mounted.
fn make_mount_point(real: &Path, place: &Path) -> std::io::Result<()> {
    if real.is_dir() {
        return fs::create_dir_all(place);
    }
    place.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(place, "")
}

/// Decides what to mount where.
struct Planner<'a> {
    settings: &'a Settings,
    scratch: &'a Path,
    mount_points: Vec<PathBuf>,
    mounts: Vec<(PathBuf, Source)>,
}

impl Planner<'_> {
    fn new_skeleton(&mut self, path: &Path) -> std::io::Result<PathBuf> {
        let skeleton = self.scratch.join(format!("skeleton-{}", self.mounts.len()));
        fs::create_dir(&skeleton)?;
        self.mounts.push((path.into(), Source::Overlay(skeleton.clone())));
        Ok(skeleton)
    }

    fn add_folder(&mut self, path: &Path) -> std::io::Result<()> {
        let Settings { private, kept, sockets, .. } = self.settings;
        if private.hidden.iter().any(|hidden| hidden == path) {
            let skeleton = self.new_skeleton(path)?;
            let (shown, real) = (&private.shown, kept.iter().chain(sockets));
            let own = home().into_iter().chain([std::env::temp_dir()]);
            for inner in shown.iter().chain(real).cloned().chain(own).filter(|inner| inner != path) {
                let Ok(rest) = inner.strip_prefix(path) else { continue };
                make_mount_point(&inner, &skeleton.join(rest))?;
                if shown.contains(&inner) && inner.is_dir() {
                    self.add_folder(&inner)?;
                } else if shown.contains(&inner) {
                    self.mounts.push((inner.clone(), Source::ReadOnly(inner)));
                }
            }
        } else if self.mount_points.iter().any(|point| point != path && point.starts_with(path)) {
            let skeleton = self.new_skeleton(path)?;
            self.fill_skeleton(path, &skeleton)?;
        } else {
            self.mounts.push((path.into(), Source::Overlay(path.into())));
        }
        Ok(())
    }

    fn fill_skeleton(&mut self, folder: &Path, skeleton: &Path) -> std::io::Result<()> {
        for path in entries(folder) {
            let (Ok(metadata), Some(name)) = (path.symlink_metadata(), path.file_name()) else { continue };
            let place = skeleton.join(name);
            if metadata.is_symlink() {
                symlink(path.read_link()?, place)?;
                continue;
            }
            // No overlay lies over the root, so a change to a copy there would stay.
            let is_copied =
                metadata.is_file() && metadata.len() <= MAX_COPIED_BYTES && folder.parent().is_some();
            if is_copied && copy_file(&path, &place).is_ok() {
                continue;
            }
            make_mount_point(&path, &place)?;
            match path.to_str() {
                Some("/proc") => self.mounts.push((path, Source::New("proc", ""))),
                Some("/dev") => self.add_devices()?,
                Some("/sys") => self.mounts.push((path.clone(), Source::ReadOnly(path))),
                _ if metadata.is_dir() => self.add_folder(&path)?,
                _ if metadata.is_file() => self.mounts.push((path.clone(), Source::ReadOnly(path))),
                _ => {}
            }
        }
        Ok(())
    }

    /// Adds a `/dev` with no disk in it. The graphics cards are there for agents that run a model of their own.
    fn add_devices(&mut self) -> std::io::Result<()> {
        let (real, skeleton) = (Path::new("/dev"), self.scratch.join("dev"));
        ["pts", "shm"].iter().try_for_each(|name| fs::create_dir_all(skeleton.join(name)))?;
        DEVICE_LINKS.iter().try_for_each(|(name, target)| symlink(target, skeleton.join(name)))?;
        self.mounts.push((real.into(), Source::ReadOnly(skeleton.clone())));
        self.mounts.push((real.join("pts"), Source::New("devpts", "newinstance,ptmxmode=666")));
        self.new_skeleton(&real.join("shm"))?;
        for device in entries(real) {
            let name = device.file_name().unwrap_or_default().to_string_lossy();
            if DEVICES.contains(&&*name) || name.starts_with("nvidia") {
                make_mount_point(&device, &skeleton.join(&*name))?;
                self.mounts.push((device, Source::Real));
            }
        }
        Ok(())
    }

    fn plan(mut self, root: &Path) -> std::io::Result<Vec<(PathBuf, Source)>> {
        let Settings { folder, workdir, kept, sockets, private, is_network_open, .. } = self.settings;
        self.fill_skeleton(Path::new("/"), root)?;
        // A write cannot pass through a folder of another user's, so the usual places get their own overlays.
        let usual = [folder.clone(), workdir.clone(), std::env::temp_dir(), "/var/tmp".into()];
        for path in usual.into_iter().chain(home()).filter_map(|path| path.canonicalize().ok()) {
            let is_hidden = private.hidden.iter().any(|hidden| path.starts_with(hidden));
            if !is_hidden && path.parent().is_some() && self.mounts.iter().all(|(other, _)| *other != path) {
                self.add_folder(&path)?;
            }
        }
        let mut real = [&kept[..], sockets].concat();
        if *is_network_open && private.hidden.is_empty() {
            real.extend(listening_sockets().into_iter().filter(|path| !path.starts_with("/dev")));
        }
        self.mounts.extend(real.into_iter().map(|path| (path, Source::Real)));
        self.mounts.sort_by(|(one, _), (other, _)| one.cmp(other));
        let is_in_kept = |path: &Path| kept.iter().any(|kept| path.starts_with(kept));
        self.mounts.retain(|(path, source)| matches!(source, Source::Real) || !is_in_kept(path));
        Ok(self.mounts)
    }
}

impl Overlays {
    pub fn new(settings: &Settings, scratch: &Path) -> Result<Self> {
        let table = fs::read("/proc/self/mountinfo")?;
        let table = String::from_utf8_lossy(&table);
        let mut mount_points =
            Vec::from_iter(table.lines().filter_map(|line| line.split(' ').nth(4)).map(unescape));
        mount_points.extend(settings.private.hidden.iter().cloned());
        mount_new("tmpfs", scratch, MAX_WRITTEN).context("the system refuses a tmpfs")?;
        let root = scratch.join("root");
        fs::create_dir(&root)?;
        let mounts = Planner { settings, scratch, mount_points, mounts: Vec::new() }.plan(&root)?;
        let in_root = entries(&root).into_iter().map(|path| (path.clone(), path.read_link().ok())).collect();
        let is_privileged = fs::read_to_string("/proc/self/uid_map")?.contains(&u32::MAX.to_string());
        let options = if is_privileged { "" } else { ",userxattr" };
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
