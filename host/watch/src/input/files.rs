//! Reads trace files: OTLP, Tempo, Jaeger or conversations. JSON Lines files are read a line at a time.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use bulwark_common::limits::MAX_FILES_LISTED;
use bulwark_common::seed::Digest;
use bulwark_common::{InputError, encoding};
use bulwark_protocols::otlp;
use flate2::bufread::MultiGzDecoder;
use serde_json::Value;

use super::export::{self, FormatError};
use super::jaeger;
use super::messages::{self, first_field};
use crate::episode::{ObservedSpan, TraceIdentity};
use crate::limits::MAX_EXPORT_BYTES;

/// One export, or one conversation.
pub struct TraceRecord {
    pub spans: Vec<ObservedSpan>,
    /// A conversation's fields other than `messages`. It is null for an export.
    pub labels: Value,
}

/// A callback that gets each record, or what is wrong with it.
pub type RecordHandler<'a> = &'a mut dyn FnMut(Result<TraceRecord, InputError>) -> Result<()>;

fn parse_record(mut document: Value) -> Result<TraceRecord, FormatError> {
    let Some(listed) = document["messages"].as_array() else {
        let spans = if otlp::resource_spans(&document).is_some() || document.get("resourceSpans").is_some() {
            export::from_json(&document)
        } else {
            jaeger::spans(&document).ok_or(FormatError::UnknownFormat)?.map(export::read_span).collect()
        };
        return Ok(TraceRecord { spans: spans?, labels: Value::Null });
    };
    let told = messages::read_episode(listed, None);
    let agent = first_field(&document, &["agent", "suite_name"]).as_str().unwrap_or("agent").into();
    let trace = Digest::of(document["messages"].take().to_string()).to_string();
    let of = TraceIdentity { agent, trace, run: None };
    let span = ObservedSpan { of, id: "conversation".into(), is_root: true, told, ..ObservedSpan::default() };
    Ok(TraceRecord { spans: vec![span], labels: document })
}

fn open(path: &Path) -> std::io::Result<Box<dyn BufRead>> {
    let mut file = BufReader::new(File::open(path)?);
    let is_gzip = file.fill_buf()?.starts_with(b"\x1f\x8b");
    Ok(if is_gzip { Box::new(BufReader::new(MultiGzDecoder::new(file))) } else { Box::new(file) })
}

fn refuse(path: &Path, problem: impl Display) -> InputError {
    InputError::new(format!("{} {problem}", path.display()))
}

fn parse_line(line: &[u8]) -> Result<Value, FormatError> {
    Ok(serde_json::from_slice(line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line))?)
}

/// Reads a whole file at once. This is for any file that is not JSON Lines in UTF-8.
fn read_whole_file(path: &Path, bytes: Vec<u8>, each: RecordHandler) -> Result<()> {
    if bytes.len() as u64 > MAX_EXPORT_BYTES {
        bail!(refuse(path, FormatError::TooLarge).hint("put one JSON object on each line, in UTF-8"));
    }
    if let Some(Ok(spans)) = otlp::sniff_protobuf(&bytes).map(|spans| spans.map(export::read_span).collect())
    {
        return each(Ok(TraceRecord { spans, labels: Value::Null }));
    }
    let text = encoding::decode_text_file(bytes, MAX_EXPORT_BYTES);
    let text = text.map_err(|error| refuse(path, format!("is {error}")))?;
    for document in serde_json::Deserializer::from_str(&text).into_iter::<Value>() {
        let documents = match document.map_err(|error| refuse(path, FormatError::Json(error)))? {
            Value::Array(documents) => documents,
            document => vec![document],
        };
        for document in documents {
            each(Ok(parse_record(document).map_err(|error| refuse(path, error))?))?;
        }
    }
    Ok(())
}

/// Calls `each` for the records after the first `skip` lines. Returns the number of complete lines.
pub fn read_records(path: &Path, skip: u64, each: RecordHandler) -> Result<u64> {
    let unreadable = |error: std::io::Error| refuse(path, format!("cannot be read: {error}"));
    let (mut file, mut line) = (open(path).map_err(unreadable)?, Vec::new());
    (&mut file).take(MAX_EXPORT_BYTES + 1).read_until(b'\n', &mut line).map_err(unreadable)?;
    if !parse_line(&line).is_ok_and(|first| first.is_object()) {
        file.take(MAX_EXPORT_BYTES + 1).read_to_end(&mut line).map_err(unreadable)?;
        return read_whole_file(path, line, each).map(|()| 0);
    }
    let (mut file, mut ended) = (Cursor::new(std::mem::take(&mut line)).chain(file), 0);
    while (&mut file).take(MAX_EXPORT_BYTES + 1).read_until(b'\n', &mut line).map_err(unreadable)? > 0 {
        let (number, is_too_large) = (ended + 1, line.len() as u64 > MAX_EXPORT_BYTES);
        let has_ended =
            line.ends_with(b"\n") || (is_too_large && file.skip_until(b'\n').map_err(unreadable)? > 0);
        if number > skip && !line.trim_ascii().is_empty() {
            let document = if is_too_large { Err(FormatError::TooLarge) } else { parse_line(&line) };
            let locate = |error| InputError::new(format!("line {number} of {} {error}", path.display()));
            each(document.and_then(parse_record).map_err(locate))?;
        }
        ended += u64::from(has_ended);
        line.clear();
    }
    Ok(ended)
}

/// Lists a folder's files that are not hidden, in order. If the path is a file, it lists only that.
pub fn list_files(path: &Path) -> Result<Vec<PathBuf>, InputError> {
    let unreadable = |error| refuse(path, format!("cannot be read: {error}"));
    if !path.metadata().map_err(unreadable)?.is_dir() {
        return Ok(vec![path.into()]);
    }
    let entries = path.read_dir().map_err(unreadable)?.flatten();
    let shown = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let files = shown.map(|entry| entry.path()).filter(|file| file.is_file());
    let mut files: Vec<_> = files.take(MAX_FILES_LISTED + 1).collect();
    if files.len() > MAX_FILES_LISTED {
        return Err(refuse(path, format!("has over {MAX_FILES_LISTED} files")));
    }
    files.sort();
    Ok(files)
}
