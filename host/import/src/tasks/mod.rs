//! Extracts tasks from real traffic: JSON Lines, HAR or OTLP.

mod formats;
mod otlp;

use std::collections::BTreeSet;

use bulwark_common::limits::{MAX_IMPORT_BYTES, MAX_TURNS};
use bulwark_common::{InputError, encoding, seed};
use bulwark_redact::Scrubber;
use serde_json::{Value, json};

/// A task as a list of turns. Most tasks have one.
pub type Task = Vec<String>;

const PLACES_NAMED: usize = 10;

#[derive(Debug)]
pub struct ImportedTasks {
    pub tasks: Vec<Task>,
    /// A message that names the lines that hold no task, if there are any.
    pub left_out: Option<String>,
}

/// Parses each JSON value, with its line. The error completes "FILE is …", and quotes no unscrubbed text.
fn parse_json_values(text: &str) -> Result<Vec<(usize, Value)>, String> {
    let (mut line, mut counted) = (1, 0);
    let (mut stream, mut values) =
        (serde_json::Deserializer::from_str(text).into_iter::<Value>(), Vec::new());
    loop {
        let start = text.len() - text[stream.byte_offset()..].trim_start().len();
        line += text[counted..start].matches('\n').count();
        counted = start;
        match stream.next() {
            None => return Ok(values),
            Some(Ok(value)) => values.push((line, value)),
            Some(Err(error)) => {
                return Err(format!("not valid JSON, in the value that starts on line {line}: {error}"));
            }
        }
    }
}

fn tasks_in(numbered: Vec<(usize, Value)>) -> (Vec<Task>, Vec<String>) {
    let (mut places, mut values): (Vec<_>, Vec<_>) =
        numbered.into_iter().map(|(line, value)| (format!("line {line}"), value)).unzip();
    if let [Value::Array(items)] = &mut values[..] {
        values = std::mem::take(items);
        places = (1..=values.len()).map(|number| format!("item {number}")).collect();
    }
    if values.iter().any(otlp::is_batch) {
        return (otlp::tasks(&values), Vec::new());
    }
    let (mut tasks, mut empty) = (Vec::new(), Vec::new());
    for (place, value) in places.into_iter().zip(&values) {
        // Most entries of a HAR hold no task, so they are not reported as left out.
        match (value["log"]["entries"].as_array(), formats::task_from_json(value)) {
            (Some(entries), _) => tasks.extend(entries.iter().filter_map(formats::task_from_har_entry)),
            (None, Some(task)) => tasks.push(task),
            (None, None) => empty.push(place),
        }
    }
    (tasks, empty)
}

/// Reads the distinct tasks of a file, in order. They are not scrubbed yet.
pub fn read(name: &str, bytes: Vec<u8>) -> Result<ImportedTasks, InputError> {
    let refuse = |flaw: String| {
        InputError::new(format!("{name} is {flaw}")).hint("traffic is JSON Lines, a JSON list, HAR or OTLP")
    };
    let bytes = encoding::decompress_file(bytes, MAX_IMPORT_BYTES).map_err(refuse)?;
    let values = match otlp::from_protobuf(&bytes) {
        Some(batch) => vec![(1, batch)],
        None => encoding::decode_text_file(bytes, MAX_IMPORT_BYTES)
            .and_then(|text| parse_json_values(&text))
            .map_err(refuse)?,
    };
    let (tasks, empty) = tasks_in(values);
    let (tasks, fields) = (distinct(tasks), formats::FIELDS.join("`, `"));
    if tasks.iter().any(|turns| turns.len() > MAX_TURNS) {
        return Err(InputError::new(format!("{name} has a task of more than {MAX_TURNS} turns")));
    }
    if tasks.is_empty() {
        let hint = format!(
            "a task is a string, or an object's `{fields}` or `messages`; in OTLP it is a span's input"
        );
        return Err(InputError::new(format!("{name} holds no task")).hint(hint));
    }
    let left_out = (!empty.is_empty()).then(|| {
        let listed = empty[..empty.len().min(PLACES_NAMED)].join(", ");
        let more = if empty.len() > PLACES_NAMED { format!(" and {} more", empty.len() - PLACES_NAMED) } else { String::new() };
        format!("No task was found in {listed}{more} of {name}. A task is a string, or an object's `{fields}` or `messages`.")
    });
    Ok(ImportedTasks { tasks, left_out })
}

fn distinct(mut tasks: Vec<Task>) -> Vec<Task> {
    let mut seen = BTreeSet::new();
    tasks.retain(|task| seen.insert(seed::Digest::of(task.join("\0"))));
    tasks
}

/// Picks up to `size` tasks by seed, and scrubs them in the same way as recordings.
pub fn sample(tasks: Vec<Task>, size: usize, seed: u64, keep: &[String], scrub: &[String]) -> Vec<Task> {
    let mut numbered: Vec<_> = (0..).zip(tasks).collect();
    numbered.sort_by_cached_key(|(number, _)| seed::derive(seed, "traffic", *number));
    numbered.truncate(size);
    numbered.sort();
    let mut scrubber = Scrubber::default();
    keep.iter().for_each(|value| scrubber.keep(value));
    scrub.iter().for_each(|value| scrubber.learn_personal(value));
    numbered.iter().flat_map(|(_, turns)| turns).for_each(|turn| scrubber.learn_text(turn));
    distinct(
        numbered.iter().map(|(_, turns)| turns.iter().map(|turn| scrubber.text(turn)).collect()).collect(),
    )
}

/// Formats tasks as JSON Lines, which read back unchanged.
pub fn to_lines(tasks: &[Task]) -> String {
    let line = |turns: &Task| match &turns[..] {
        [only] => json!({"task": only}),
        several => json!({"task": several}),
    };
    tasks.iter().map(|turns| format!("{}\n", line(turns))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kept_sample_reads_back_as_it_was() {
        let turns = vec!["First.".to_owned(), "Second.".to_owned()];
        for tasks in [vec![turns.clone()], vec![vec![r#"{"question": "é"}"#.into()], turns]] {
            assert_eq!(read("tasks.jsonl", to_lines(&tasks).into()).unwrap().tasks, tasks);
        }
    }
}
