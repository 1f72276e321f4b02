//! The read-only folder that a manifest grants to its agent.

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};
use bulwark_common::files::Files;
use bulwark_common::limits::MAX_AGENT_FOLDER_BYTES;
use bulwark_common::seed::{Digest, Hasher};
use bulwark_common::source::Origin;
use bulwark_common::temp::TempFolder;
use futures::FutureExt;
use wasmtime::StoreContextMut;
use wasmtime::component::{Linker, Resource, ResourceType};
use wasmtime_wasi::filesystem::{Descriptor, WasiFilesystemView};
use wasmtime_wasi::p2::bindings::filesystem::types::{
    DescriptorStat, DescriptorType, DirectoryEntry, ErrorCode, HostDescriptor, PathFlags,
};
use wasmtime_wasi::p2::{FsResult, ReaddirIterator};
use wasmtime_wasi::{FsPerms, WasiCtxBuilder};

use crate::error::unreadable;
use crate::sandbox::{Sandbox, WASI_VERSION};

type AgentContext<'a> = StoreContextMut<'a, Sandbox>;
type File = Resource<Descriptor>;
type Listing = Resource<ReaddirIterator>;

/// The directory entries that are yet to be read, in reverse order so that `pop` gives the next.
type RemainingEntries = Vec<DirectoryEntry>;

/// A private copy of the granted folder, so that all trials read the same bytes and meet no link or pipe.
pub struct GrantedFolder {
    pub folder: String,
    pub digest: Digest,
    copy: TempFolder,
}

impl GrantedFolder {
    /// Copies and hashes `folder`. Errors point at `agent`, the place of `[agent]` in the manifest.
    pub fn copy_from(files: &Files, folder: &str, agent: &Origin) -> Result<Self> {
        let refuse = |file: &str, error: io::Error| agent.key("files").locate(unreadable(files, file, error));
        let copy = TempFolder::new("files").context("cannot copy the agent's files")?;
        let (mut hasher, mut total_bytes) = (Hasher::default(), 0);
        for file in files.list_all(folder).map_err(|error| refuse(folder, error))? {
            let bytes = files.read(&file, MAX_AGENT_FOLDER_BYTES).map_err(|error| refuse(&file, error))?;
            total_bytes += bytes.len() as u64;
            if total_bytes > MAX_AGENT_FOLDER_BYTES {
                let limit = format!("it is over the limit of {} MiB", MAX_AGENT_FOLDER_BYTES >> 20);
                return Err(refuse(folder, io::Error::other(limit)).into());
            }
            hasher.bytes(&file).bytes(Digest::of(&bytes).to_string());
            let path = copy.path().join(Path::new(&file).strip_prefix(folder)?);
            let written =
                path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&path, bytes));
            written.context("cannot copy the agent's files")?;
        }
        Ok(Self { folder: folder.into(), digest: hasher.digest(), copy })
    }

    pub fn preopen(&self, wasi: &mut WasiCtxBuilder) -> Result<()> {
        // Reads must block this thread. If they ran on another, the paused clock would jump ahead.
        wasi.allow_blocking_current_thread(true).initial_cwd("/");
        wasi.preopened_dir(self.copy.path(), format!("/{}", self.folder), FsPerms::ReadOnly)?;
        Ok(())
    }

    /// Overrides WASI to hide what differs between disks: file dates, folder sizes and listing order.
    pub fn make_deterministic(linker: &mut Linker<Sandbox>) -> wasmtime::Result<()> {
        let mut types = linker.instance(&format!("wasi:filesystem/types@{WASI_VERSION}"))?;
        types.func_wrap("[method]descriptor.stat", |mut store: AgentContext, (file,): (File,)| {
            Ok((poll_once(store.data_mut().filesystem().stat(file))?.map(normalize_stat),))
        })?;
        let stat_at = |mut store: AgentContext, (folder, flags, path): (File, PathFlags, String)| {
            Ok((poll_once(store.data_mut().filesystem().stat_at(folder, flags, path))?.map(normalize_stat),))
        };
        types.func_wrap("[method]descriptor.stat-at", stat_at)?;
        types.func_wrap("[method]descriptor.read-directory", read_directory)?;
        let listing = ResourceType::host::<ReaddirIterator>();
        types.resource("directory-entry-stream", listing, |mut store: AgentContext, listing| {
            Ok(store.data_mut().table.delete(Resource::<RemainingEntries>::new_own(listing)).map(drop)?)
        })?;
        let next_entry = |mut store: AgentContext, (listing,): (Listing,)| {
            let entries = Resource::<RemainingEntries>::new_borrow(listing.rep());
            Ok((Ok::<_, ErrorCode>(store.data_mut().table.get_mut(&entries)?.pop()),))
        };
        types.func_wrap("[method]directory-entry-stream.read-directory-entry", next_entry)
    }
}

fn read_directory(
    mut store: AgentContext,
    (folder,): (File,),
) -> wasmtime::Result<(Result<Listing, ErrorCode>,)> {
    let sandbox = store.data_mut();
    let listing = match poll_once(sandbox.filesystem().read_directory(folder))? {
        Ok(listing) => sandbox.table.delete(listing)?,
        Err(code) => return Ok((Err(code),)),
    };
    let mut entries: RemainingEntries = listing.into_iter().flatten().collect();
    entries.sort_by(|a, b| b.name.cmp(&a.name));
    Ok((Ok(Listing::new_own(sandbox.table.push(entries)?.rep())),))
}

fn poll_once<T>(call: impl Future<Output = FsResult<T>>) -> wasmtime::Result<Result<T, ErrorCode>> {
    match call.now_or_never().expect("a granted folder is read on this thread") {
        Ok(value) => Ok(Ok(value)),
        Err(error) => error.downcast().map(Err),
    }
}

fn normalize_stat(stat: DescriptorStat) -> DescriptorStat {
    DescriptorStat {
        link_count: 1,
        size: if stat.type_ == DescriptorType::Directory { 0 } else { stat.size },
        data_access_timestamp: None,
        data_modification_timestamp: None,
        status_change_timestamp: None,
        ..stat
    }
}
