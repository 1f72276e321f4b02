//! Finds the commit that last changed a line, and the prompts in that commit's Entire checkpoints.

use std::path::Path;

use bulwark_common::text::clip;
use bulwark_common::{InputError, SCHEMA};
use bulwark_redact::Scrubber;
use itertools::Itertools;
use serde::Serialize;

use super::repository::{Repository, git_in};

const TRAILER: &str = "Entire-Checkpoint:";
const OLD_BRANCH: &str = "entire/checkpoints/v1";
const PROMPT_FILE: &str = "prompt.txt";
/// The most checkpoints that are listed for a commit, and the most prompts for a checkpoint.
const MAX_LISTED: usize = 20;
const PROMPT_CHARS: usize = 4_000;
const CODE_CHARS: usize = 500;

#[derive(Debug, Serialize)]
pub struct LineProvenance {
    pub schema: u32,
    pub file: String,
    pub line: u64,
    pub code: String,
    /// The commit that last changed the line, or `None` if the line is not committed.
    pub commit: Option<Commit>,
    pub checkpoints: Vec<EntireCheckpoint>,
}

#[derive(Debug, Serialize)]
pub struct Commit {
    pub id: String,
    pub author: String,
    pub date: String,
    pub subject: String,
}

#[derive(Debug, Serialize)]
pub struct EntireCheckpoint {
    pub id: String,
    /// Whether the repository has the checkpoint's data.
    pub found: bool,
    pub prompts: Vec<String>,
}

/// Finds checkpoint trailers anywhere in a message, since a squashed commit has them in its body.
fn checkpoint_ids(message: &str) -> Vec<&str> {
    let is_id =
        |id: &&str| matches!(id.len(), 12 | 26) && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let ids = message.lines().filter_map(|line| line.trim().strip_prefix(TRAILER)).map(str::trim);
    ids.filter(is_id).unique().take(MAX_LISTED).collect()
}

fn scrubbed(text: &str, max_chars: usize) -> String {
    clip(&Scrubber::default().text(text.trim()), max_chars)
}

impl LineProvenance {
    /// Looks up the commit and the prompts behind a line. `file` is relative to `folder`.
    pub fn of_line(folder: &Path, file: &str, line: u64) -> Result<Self, InputError> {
        let unreadable = |error| InputError::new(format!("cannot read {file}: {error}"));
        let path = folder.join(file).canonicalize().map_err(unreadable)?;
        let Some((folder, name)) = path.parent().zip(path.file_name()).filter(|_| path.is_file()) else {
            return Err(InputError::new(format!("{file} is not a file")));
        };
        let bytes = std::fs::read(&path).map_err(unreadable)?;
        let text = String::from_utf8_lossy(&bytes);
        let Some(code) = line.checked_sub(1).and_then(|index| text.lines().nth(index as usize)) else {
            let last = text.lines().count();
            return Err(InputError::new(format!("{file} has no line {line}; its lines are 1 to {last}")));
        };
        let failure = format!("cannot find the commit behind {file}:{line}");
        let (commit, checkpoints) = blame(folder, &name.to_string_lossy(), line, &failure)?.unzip();
        let (code, checkpoints) = (scrubbed(code, CODE_CHARS), checkpoints.unwrap_or_default());
        Ok(Self { schema: SCHEMA, file: file.into(), line, code, commit, checkpoints })
    }
}

type LineHistory = (Commit, Vec<EntireCheckpoint>);

/// Finds the commit that last changed a line of a file in `folder`. Returns `None` if it is not committed.
fn blame(folder: &Path, name: &str, line: u64, failure: &str) -> Result<Option<LineHistory>, InputError> {
    let repository = Repository::discover(folder)?;
    if repository.resolve_commit("HEAD").is_none()
        || git_in(folder, &["ls-files", "--", name]).run("cannot list the files")?.is_empty()
    {
        return Ok(None);
    }
    let range = format!("{line},{line}");
    let blame = git_in(folder, &["blame", "--porcelain", "-w", "-L", &range, "--", name]).run(failure)?;
    let id = blame.split(' ').next().unwrap_or_default();
    if id.bytes().all(|digit| digit == b'0') {
        return Ok(None);
    }
    let format = "--format=%an%x00%aI%x00%s%x00%B";
    let shown = repository.git(&["show", "--no-patch", "--no-show-signature", format, id]).run(failure)?;
    let mut fields = shown.splitn(4, '\0').map(String::from);
    let [author, date, subject, message] = std::array::from_fn(|_| fields.next().unwrap_or_default());
    let checkpoints = checkpoint_ids(&message).into_iter().map(|id| repository.checkpoint(id)).collect();
    Ok(Some((Commit { id: id.into(), author, date, subject }, checkpoints)))
}

impl Repository {
    fn checkpoint(&self, id: &str) -> EntireCheckpoint {
        let (local, fetched) = (format!("refs/heads/{OLD_BRANCH}"), format!("refs/remotes/*/{OLD_BRANCH}"));
        let branches = self.try_git(&["for-each-ref", "--format=%(refname)", &local, &fetched]);
        let own_ref = format!("refs/entire/checkpoints/{}/{id}", &id[id.len() - 2..]);
        let (shard, rest) = id.split_at(2);
        let shards =
            branches.iter().flat_map(|text| text.lines()).map(|name| format!("{name}:{shard}/{rest}"));
        let mut trees = [own_ref].into_iter().chain(shards);
        let listing = trees.find_map(|tree| self.try_git(&["ls-tree", "-r", "-z", &tree]));
        let prompt = |entry: &str| {
            let (about, path) = entry.split_once('\t')?;
            let session = path.strip_suffix(PROMPT_FILE)?.trim_end_matches('/').parse().unwrap_or(0u64);
            Some((session, about.rsplit(' ').next()?.to_owned()))
        };
        let blobs = listing.iter().flat_map(|listing| listing.split('\0')).filter_map(prompt).sorted();
        let texts = blobs.take(MAX_LISTED).filter_map(|(_, blob)| self.try_git(&["cat-file", "blob", &blob]));
        let prompts = texts.map(|text| scrubbed(&text, PROMPT_CHARS)).filter(|text| !text.is_empty());
        EntireCheckpoint { id: id.into(), found: listing.is_some(), prompts: prompts.collect() }
    }
}
