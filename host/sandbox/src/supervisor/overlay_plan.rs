//! Decides what to mount where, so that overlays cover all the machine's files.
//!
//! An overlay cannot span other mounts. So a folder with mounts beneath it is rebuilt as a *skeleton*: its
//! files and links are copied, and each folder in it gets an overlay or a skeleton of its own.

use std::fs;
use std::os::unix::fs::{FileTypeExt, symlink};
use std::path::{Path, PathBuf};

use super::parts::{copy_file, entries, home};
use crate::Settings;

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

pub enum Source {
    /// An overlay over this folder.
    Overlay(PathBuf),
    /// This file or folder, which can only be read.
    ReadOnly(PathBuf),
    /// The real file or folder.
    Real,
    /// A new file system of this kind, with its options.
    New(&'static str, &'static str),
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

pub fn mount_points() -> std::io::Result<Vec<PathBuf>> {
    let table = fs::read("/proc/self/mountinfo")?;
    Ok(String::from_utf8_lossy(&table)
        .lines()
        .filter_map(|line| line.split(' ').nth(4))
        .map(unescape)
        .collect())
}

/// Makes the skeletons in `scratch` and `root`, and lists the mounts, each after any that it lies in.
pub fn plan(
    settings: &Settings,
    scratch: &Path,
    mut mount_points: Vec<PathBuf>,
    root: &Path,
) -> std::io::Result<Vec<(PathBuf, Source)>> {
    mount_points.extend(settings.private.hidden.iter().cloned());
    Planner { settings, scratch, mount_points, mounts: Vec::new() }.plan(root)
}

/// Makes an empty file or folder, of the same kind as `real`, on which that can be mounted.
fn make_mount_point(real: &Path, place: &Path) -> std::io::Result<()> {
    if real.is_dir() {
        return fs::create_dir_all(place);
    }
    place.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(place, "")
}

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
