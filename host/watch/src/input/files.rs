//! Reads trace files: OTLP, Tempo, Jaeger or conversations. JSON Lines files are read a line at a time.

use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use anyhow::Result;
use bulwark_common::limits::MAX_FILES_LISTED;
use bulwark_common::seed::Digest;
use bulwark_common::{InputError, encoding};
use serde_json::Value;

use super::messages::{self, first_field};
use super::{jaeger, otlp};
use crate::episode::{ObservedSpan, TraceIdentity};
use crate::limits::MAX_EXPORT_BYTES;

/// The first byte of a protobuf export, which is the tag of `resource_spans`.
const PROTOBUF_START: u8 = 0x0a;

/// One export, or one conversation.
pub struct TraceRecord {
    pub spans: Vec<ObservedSpan>,
    /// A conversation's fields other than `messages`. It is null for an export.
    pub labels: Value,
}

/// A callback that gets each record, or what is wrong with it.
pub type RecordHandler<'a> = &'a mut dyn FnMut(Result<TraceRecord, InputError>) -> Result<()>;

fn parse_record(mut document: Value) -> Result<TraceRecord, String> {
    let Some(listed) = document["messages"].as_array() else {
        let spans = match jaeger::traces(&document) {
            _ if otlp::resource_spans(&document).is_some() || document.get("resourceSpans").is_some() => {
                otlp::from_json(&document)
            }
            Some(traces) => jaeger::spans(traces),
            None => {
                Err("has neither `resourceSpans` nor a list of `messages`, and is not Tempo's or Jaeger's"
                    .into())
            }
        };
        return Ok(TraceRecord { spans: spans?, labels: Value::Null });
    };
    let agent = first_field(&document, &["agent", "suite_name"]).as_str().unwrap_or("agent").into();
    let of = TraceIdentity {
        agent,
        trace: Digest::of(document["messages"].to_string()).to_string()[..32].into(),
        run: None,
    };
    let span = ObservedSpan {
        of,
        id: "conversation".into(),
        is_root: true,
        told: messages::read_episode(listed, None),
        ..ObservedSpan::default()
    };
    document["messages"].take();
    Ok(TraceRecord { spans: vec![span], labels: document })
}

fn open(path: &Path) -> std::io::Result<Box<dyn BufRead>> {
    let mut file = BufReader::new(File::open(path)?);
    Ok(match file.fill_buf()?.starts_with(b"\x1f\x8b") {
        true => Box::new(BufReader::new(flate2::bufread::MultiGzDecoder::new(file))),
        false => Box::new(file),
    })
}

fn too_large() -> String {
    format!("is over the limit of {} MiB", MAX_EXPORT_BYTES >> 20)
}

fn parse_line(line: &[u8]) -> Result<Value, String> {
    serde_json::from_slice(line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line))
        .map_err(|error| format!("is not JSON: {error}"))
}

/// Reads a whole file at once. This is for any file that is not JSON Lines in UTF-8.
fn read_whole_file(
    bytes: Vec<u8>,
    each: &mut dyn FnMut(TraceRecord) -> Result<()>,
    refuse: &dyn Fn(String) -> InputError,
) -> Result<()> {
    if bytes.len() as u64 > MAX_EXPORT_BYTES {
        return Err(refuse(too_large()).hint("put one JSON object on each line, in UTF-8").into());
    }
    if let Some(spans) =
        (bytes.first() == Some(&PROTOBUF_START)).then(|| otlp::from_protobuf(&bytes).ok()).flatten()
    {
        return each(TraceRecord { spans, labels: Value::Null });
    }
    let text = encoding::decode_text_file(bytes, MAX_EXPORT_BYTES)
        .map_err(|problem| refuse(format!("is {problem}")))?;
    for document in serde_json::Deserializer::from_str(&text).into_iter::<Value>() {
        let documents = match document.map_err(|error| refuse(format!("is not JSON: {error}")))? {
            Value::Array(documents) => documents,
            document => vec![document],
        };
        documents.into_iter().try_for_each(|document| each(parse_record(document).map_err(refuse)?))?;
    }
    Ok(())
}

/// Calls `each` for the records after the first `skip` lines. Returns the number of complete lines.
pub fn read_records(path: &Path, skip: u64, each: RecordHandler) -> Result<u64> {
    let refuse = |problem: String| InputError::new(format!("{} {problem}", path.display()));
    let unreadable = |error: std::io::Error| refuse(format!("cannot be read: {error}"));
    let (mut file, mut line) = (open(path).map_err(unreadable)?, Vec::new());
    (&mut file).take(MAX_EXPORT_BYTES + 1).read_until(b'\n', &mut line).map_err(unreadable)?;
    if !parse_line(&line).is_ok_and(|first| first.is_object()) {
        file.take(MAX_EXPORT_BYTES + 1).read_to_end(&mut line).map_err(unreadable)?;
        return read_whole_file(line, &mut |record| each(Ok(record)), &refuse).map(|()| 0);
    }
    let (mut file, mut ended) = (Cursor::new(std::mem::take(&mut line)).chain(file), 0);
    while (&mut file).take(MAX_EXPORT_BYTES + 1).read_until(b'\n', &mut line).map_err(unreadable)? > 0 {
        let (number, is_too_large) = (ended + 1, line.len() as u64 > MAX_EXPORT_BYTES);
        let has_ended =
            line.ends_with(b"\n") || (is_too_large && file.skip_until(b'\n').map_err(unreadable)? > 0);
        if number > skip && !line.trim_ascii().is_empty() {
            let found =
                if is_too_large { Err(too_large()) } else { parse_line(&line).and_then(parse_record) };
            each(found.map_err(|problem| {
                InputError::new(format!("line {number} of {} {problem}", path.display()))
            }))?;
        }
        ended += u64::from(has_ended);
        line.clear();
    }
    Ok(ended)
}

/// Lists a folder's files that are not hidden, in order. If the path is a file, it lists only that.
pub fn list_files(path: &Path) -> Result<Vec<PathBuf>, InputError> {
    let unreadable = |error| InputError::new(format!("{} cannot be read: {error}", path.display()));
    if !path.metadata().map_err(unreadable)?.is_dir() {
        return Ok(vec![path.into()]);
    }
    let entries = path.read_dir().map_err(unreadable)?.flatten();
    let shown = entries
        .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
        .map(|entry| entry.path());
    let mut files: Vec<_> = shown.filter(|file| file.is_file()).take(MAX_FILES_LISTED + 1).collect();
    if files.len() > MAX_FILES_LISTED {
        return Err(InputError::new(format!("{} has over {MAX_FILES_LISTED} files", path.display())));
    }
    files.sort();
    Ok(files)
}
