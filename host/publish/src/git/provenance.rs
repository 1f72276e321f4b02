//! Finds the commit that last changed a line, and the prompts in that commit's Entire checkpoints.

use std::path::Path;

use bulwark_common::text::clip;
use bulwark_common::{InputError, SCHEMA};
use bulwark_redact::Scrubber;
use serde::Serialize;

use crate::git::{GitCommand, Repository};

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
    let mut ids = Vec::new();
    for id in message.lines().filter_map(|line| line.trim().strip_prefix(TRAILER)).map(str::trim) {
        if matches!(id.len(), 12 | 26)
            && id.bytes().all(|byte| byte.is_ascii_alphanumeric())
            && !ids.contains(&id)
        {
            ids.push(id);
        }
    }
    ids.truncate(MAX_LISTED);
    ids
}

fn scrubbed(text: &str, max_chars: usize) -> String {
    clip(&Scrubber::default().text(text.trim()), max_chars)
}

impl LineProvenance {
    /// Looks up the commit and the prompts behind a line. `file` is relative to `folder`.
    pub fn of_line(folder: &Path, file: &str, line: u64) -> Result<Self, InputError> {
        let path = folder.join(file);
        let unreadable = |error| InputError::new(format!("cannot read {file}: {error}"));
        let path = path.canonicalize().map_err(unreadable)?;
        let (folder, name) = path
            .parent()
            .zip(path.file_name())
            .filter(|_| path.is_file())
            .ok_or_else(|| InputError::new(format!("{file} is no file")))?;
        let text = std::fs::read(&path).map_err(unreadable)?;
        let text = String::from_utf8_lossy(&text);
        let code = line.checked_sub(1).and_then(|index| text.lines().nth(index as usize));
        let code = code.ok_or_else(|| {
            InputError::new(format!("{file} has no line {line}; its lines are 1 to {}", text.lines().count()))
        })?;
        let mut found = Self {
            schema: SCHEMA,
            file: file.into(),
            line,
            code: scrubbed(code, CODE_CHARS),
            commit: None,
            checkpoints: Vec::new(),
        };

        let (repository, name) = (Repository::discover(folder)?, name.to_string_lossy());
        if repository.resolve_commit("HEAD").is_none()
            || GitCommand::in_folder(folder, ["ls-files", "--", &name])
                .run("cannot list the files")?
                .is_empty()
        {
            return Ok(found);
        }
        let failure = format!("cannot find the commit behind {file}:{line}");
        let blame = GitCommand::in_folder(
            folder,
            ["blame", "--porcelain", "-w", "-L", &format!("{line},{line}"), "--", &name],
        )
        .run(&failure)?;
        let id = blame.split(' ').next().unwrap_or_default();
        if id.bytes().all(|digit| digit == b'0') {
            return Ok(found);
        }
        let shown = repository
            .git(["show", "--no-patch", "--no-show-signature", "--format=%an%x00%aI%x00%s%x00%B", id])
            .run(&failure)?;
        let mut fields = shown.splitn(4, '\0');
        let [author, date, subject, message] = [(); 4].map(|()| fields.next().unwrap_or_default());
        found.commit =
            Some(Commit { id: id.into(), author: author.into(), date: date.into(), subject: subject.into() });
        found.checkpoints = checkpoint_ids(message).into_iter().map(|id| repository.checkpoint(id)).collect();
        Ok(found)
    }
}

impl Repository {
    fn checkpoint(&self, id: &str) -> EntireCheckpoint {
        let (local, fetched) = (format!("refs/heads/{OLD_BRANCH}"), format!("refs/remotes/*/{OLD_BRANCH}"));
        let branches =
            self.try_git(["for-each-ref", "--format=%(refname)", &local, &fetched]).unwrap_or_default();
        let own_ref = format!("refs/entire/checkpoints/{}/{id}", &id[id.len() - 2..]);
        let mut trees = std::iter::once(own_ref)
            .chain(branches.lines().map(|branch| format!("{branch}:{}/{}", &id[..2], &id[2..])));
        let listing = trees.find_map(|tree| self.try_git(["ls-tree", "-r", "-z", &tree]));
        let prompt = |entry: &str| {
            let (about, path) = entry.split_once('\t')?;
            let session =
                path.strip_suffix(PROMPT_FILE)?.trim_end_matches('/').parse::<u64>().unwrap_or_default();
            Some((session, about.rsplit(' ').next()?.to_owned()))
        };
        let mut blobs: Vec<_> =
            listing.iter().flat_map(|listing| listing.split('\0')).filter_map(prompt).collect();
        blobs.sort();
        let texts =
            blobs.iter().take(MAX_LISTED).filter_map(|(_, blob)| self.try_git(["cat-file", "blob", blob]));
        let prompts =
            texts.map(|text| scrubbed(&text, PROMPT_CHARS)).filter(|text| !text.is_empty()).collect();
        EntireCheckpoint { id: id.into(), found: listing.is_some(), prompts }
    }
}
