//! Tasks from real traffic: JSON Lines, HAR or OTLP.

mod otlp;
mod shapes;

use std::collections::BTreeSet;

use bulwark_core::limits::{MAX_IMPORT_BYTES, MAX_TURNS};
use bulwark_core::scrub::Scrubber;
use bulwark_core::{InputError, coding, seed};
use serde_json::{Value, json};

/// Its turns, of which most have one.
pub type Task = Vec<String>;

/// Each JSON value of a text. The error completes "FILE is …", and shows nothing of the text, which is not scrubbed.
fn values(text: &str) -> Result<Vec<Value>, String> {
    let (mut stream, mut values) =
        (serde_json::Deserializer::from_str(text).into_iter::<Value>(), Vec::new());
    loop {
        let start = text.len() - text[stream.byte_offset()..].trim_start().len();
        match stream.next() {
            None => return Ok(values),
            Some(Ok(value)) => values.push(value),
            Some(Err(error)) => {
                let line = text[..start].matches('\n').count() + 1;
                return Err(format!("not valid JSON, in the value that starts on line {line}: {error}"));
            }
        }
    }
}

fn tasks_in(mut values: Vec<Value>) -> Vec<Task> {
    if let [Value::Array(items)] = &mut values[..] {
        values = std::mem::take(items);
    }
    if values.iter().any(otlp::is_batch) {
        return otlp::tasks(&values);
    }
    let of_value = |value: &Value| match value["log"]["entries"].as_array() {
        Some(entries) => entries.iter().filter_map(shapes::of_entry).collect(),
        None => Vec::from_iter(shapes::task(value)),
    };
    values.iter().flat_map(of_value).collect()
}

/// The distinct tasks of a file, in its order and not yet scrubbed.
pub fn read(name: &str, bytes: Vec<u8>) -> Result<Vec<Task>, InputError> {
    let refuse = |flaw: String| {
        InputError::new(format!("{name} is {flaw}")).hint("traffic is JSON Lines, a JSON list, HAR or OTLP")
    };
    let bytes = coding::file_bytes(bytes, MAX_IMPORT_BYTES).map_err(refuse)?;
    let values = match otlp::from_protobuf(&bytes) {
        Some(batch) => vec![batch],
        None => coding::file_text(bytes, MAX_IMPORT_BYTES).and_then(|text| values(&text)).map_err(refuse)?,
    };
    let tasks = distinct(tasks_in(values));
    if tasks.iter().any(|turns| turns.len() > MAX_TURNS) {
        return Err(InputError::new(format!("{name} has a task of more than {MAX_TURNS} turns")));
    }
    if tasks.is_empty() {
        let fields = shapes::FIELDS.join("`, `");
        let hint = format!(
            "a task is a string, or an object's `{fields}` or `messages`; in OTLP it is a span's input"
        );
        return Err(InputError::new(format!("{name} holds no task")).hint(hint));
    }
    Ok(tasks)
}

fn distinct(mut tasks: Vec<Task>) -> Vec<Task> {
    let mut seen = BTreeSet::new();
    tasks.retain(|task| seen.insert(seed::Digest::of(task.join("\0"))));
    tasks
}

/// Up to `size` of the tasks, by seed, scrubbed as recordings are.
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

/// As JSON Lines that [`read`] gives back unchanged.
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
            assert_eq!(read("tasks.jsonl", to_lines(&tasks).into()).unwrap(), tasks);
        }
    }
}
