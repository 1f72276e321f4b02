//! Locks on files, and renames that an overlay refuses.

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bulwark_clock::NEVER;

use crate::errno::{errno, fail};
use crate::scheduler::{Interruptible, Me, WaitFor};

impl Me {
    fn lock_file(self, try_lock: impl Fn() -> c_int) -> c_int {
        let is_held = |result: &c_int| *result != 0 && matches!(errno(), libc::EAGAIN | libc::EACCES);
        let attempt = || Some(try_lock()).filter(|result| !is_held(result));
        self.wait(WaitFor::AnyChange, NEVER, Interruptible::UnlessRestarted, attempt).unwrap_or_else(fail)
    }
}

/// The real function is variadic, with one more argument that is a number or a pointer.
#[unsafe(no_mangle)]
unsafe extern "C" fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int {
    let real = real!(fcntl(c_int, c_int, usize) -> c_int);
    let without_waiting = match command {
        libc::F_SETLKW => libc::F_SETLK,
        libc::F_OFD_SETLKW => libc::F_OFD_SETLK,
        _ => return real(fd, command, argument),
    };
    Me::enter().map_or_else(
        || real(fd, command, argument),
        |me| me.lock_file(|| real(fd, without_waiting, argument)),
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fcntl64(fd: c_int, command: c_int, argument: usize) -> c_int {
    fcntl(fd, command, argument)
}

/// Moves a folder one entry at a time. Both paths must be on one file system.
/// For a user other than root, an overlay cannot rename a folder that was there before the trial.
unsafe fn move_folder(from: &Path, to: &Path) -> std::io::Result<()> {
    let folder = from.symlink_metadata()?;
    if !folder.is_dir() || folder.dev() != std::path::absolute(to)?.parent().unwrap_or(to).metadata()?.dev() {
        return Err(std::io::Error::from_raw_os_error(libc::EXDEV));
    }
    if to.exists() {
        fs::remove_dir(to)?;
    }
    fs::create_dir(to)?;
    for entry in Vec::from_iter(fs::read_dir(from)?) {
        let name = entry?.file_name();
        let path = |folder: &Path| CString::new(folder.join(&name).as_os_str().as_bytes());
        if rename(path(from)?.as_ptr(), path(to)?.as_ptr()) != 0 {
            return Err(std::io::Error::last_os_error());
        }
    }
    fs::set_permissions(to, folder.permissions())?;
    fs::remove_dir(from)
}

/// An ordinary user's overlay cannot rename a folder that was there before the trial.
#[unsafe(no_mangle)]
unsafe extern "C" fn rename(from: *const c_char, to: *const c_char) -> c_int {
    let result = real!(rename(*const c_char, *const c_char) -> c_int)(from, to);
    if result == 0 || errno() != libc::EXDEV {
        return result;
    }
    let path = |text| Path::new(OsStr::from_bytes(CStr::from_ptr(text).to_bytes()));
    move_folder(path(from), path(to))
        .map_or_else(|error| fail(error.raw_os_error().unwrap_or(libc::EXDEV)), |()| 0)
}

intercept! {
    fn flock(fd: c_int, operation: c_int) -> c_int = |me, real| {
        if operation & libc::LOCK_NB != 0 {
            return real(fd, operation);
        }
        me.lock_file(|| real(fd, operation | libc::LOCK_NB))
    };

    fn lockf(fd: c_int, command: c_int, length: libc::off_t) -> c_int = |me, real| {
        if command != libc::F_LOCK {
            return real(fd, command, length);
        }
        me.lock_file(|| real(fd, libc::F_TLOCK, length))
    };

    fn lockf64(fd: c_int, command: c_int, length: libc::off_t) -> c_int = |_, _| lockf(fd, command, length);
}
