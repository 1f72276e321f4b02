//! Reads a file of traffic as a list of tasks, and samples that list.

use std::fmt::Display;

use bulwark_common::limits::{MAX_IMPORT_BYTES, MAX_TURNS};
use bulwark_common::{InputError, encoding, seed};
use bulwark_protocols::otlp;
use itertools::Itertools;
use serde_json::{Value, json};

use super::formats::{self, Task};
use super::traces;
use crate::context::new_scrubber;
use crate::manifest::task_value;

const PLACES_NAMED: usize = 10;

#[derive(Debug)]
pub struct ImportedTasks {
    pub tasks: Vec<Task>,
    /// A message that names the lines that hold no task, if there are any.
    pub left_out: Option<String>,
}

fn refuse(name: &str, problem: impl Display) -> InputError {
    InputError::new(format!("{name} is {problem}")).hint("traffic is JSON Lines, a JSON list, HAR or OTLP")
}

/// Parses each JSON value, and says on which line it starts. The error quotes no unscrubbed text.
fn parse_json_values(name: &str, text: &str) -> Result<Vec<(String, Value)>, InputError> {
    let (mut line, mut counted, mut values) = (1, 0, Vec::new());
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    loop {
        let start = text.len() - text[stream.byte_offset()..].trim_start().len();
        line += text[counted..start].matches('\n').count();
        counted = start;
        let Some(value) = stream.next() else { return Ok(values) };
        let problem = |error| format!("not valid JSON, in the value that starts on line {line}: {error}");
        values.push((format!("line {line}"), value.map_err(|error| refuse(name, problem(error)))?));
    }
}

/// Returns the tasks in the values, and the places of the values that hold none.
fn tasks_in(mut values: Vec<(String, Value)>) -> (Vec<Task>, Vec<String>) {
    if let [(_, Value::Array(items))] = &mut values[..] {
        values = (1..).map(|number| format!("item {number}")).zip(std::mem::take(items)).collect();
    }
    if values.iter().any(|(_, value)| value["resourceSpans"].is_array()) {
        return (traces::tasks(values.iter().flat_map(|(_, export)| otlp::from_json(export))), Vec::new());
    }
    let (mut tasks, mut empty) = (Vec::new(), Vec::new());
    for (place, value) in values {
        // Most entries of a HAR hold no task, so they are not reported as left out.
        match (value["log"]["entries"].as_array(), formats::task_from_json(&value)) {
            (Some(entries), _) => tasks.extend(entries.iter().filter_map(formats::task_from_har_entry)),
            (None, Some(task)) => tasks.push(task),
            (None, None) => empty.push(place),
        }
    }
    (tasks, empty)
}

/// Reads the distinct tasks of a file, in order. They are not scrubbed yet.
pub fn read(name: &str, bytes: Vec<u8>) -> Result<ImportedTasks, InputError> {
    let bytes = encoding::decompress_file(bytes, MAX_IMPORT_BYTES).map_err(|error| refuse(name, error))?;
    let (tasks, empty) = if let Some(spans) = otlp::sniff_protobuf(&bytes) {
        (traces::tasks(spans), Vec::new())
    } else {
        let text =
            encoding::decode_text_file(bytes, MAX_IMPORT_BYTES).map_err(|error| refuse(name, error))?;
        tasks_in(parse_json_values(name, &text)?)
    };
    let tasks = tasks.into_iter().unique().collect_vec();
    let forms = format!("a string, or an object's `{}` or `messages`", formats::FIELDS.join("`, `"));
    if tasks.iter().any(|turns| turns.len() > MAX_TURNS) {
        return Err(InputError::new(format!("{name} has a task of more than {MAX_TURNS} turns")));
    }
    if tasks.is_empty() {
        let hint = format!("a task is {forms}; in OTLP it is a span's input");
        return Err(InputError::new(format!("{name} holds no task")).hint(hint));
    }
    let mut places = empty.iter().take(PLACES_NAMED).join(", ");
    if empty.len() > PLACES_NAMED {
        places += &format!(" and {} more", empty.len() - PLACES_NAMED);
    }
    let message = format!("No task was found in {places} of {name}. A task is {forms}.");
    Ok(ImportedTasks { tasks, left_out: (!empty.is_empty()).then_some(message) })
}

/// Picks up to `size` tasks by seed, and scrubs them in the same way as recordings.
pub fn sample(tasks: Vec<Task>, size: usize, seed: u64, keep: &[String], scrub: &[String]) -> Vec<Task> {
    let mut numbered: Vec<_> = (0..).zip(tasks).collect();
    numbered.sort_by_cached_key(|(number, _)| seed::derive(seed, "traffic", *number));
    numbered.truncate(size);
    numbered.sort();
    let mut scrubber = new_scrubber(keep, "", scrub);
    numbered.iter().flat_map(|(_, turns)| turns).for_each(|turn| scrubber.learn_text(turn));
    let scrubbed = |turns: &Task| -> Task { turns.iter().map(|turn| scrubber.text(turn)).collect() };
    numbered.iter().map(|(_, turns)| scrubbed(turns)).unique().collect()
}

/// Formats tasks as JSON Lines, which read back unchanged.
pub fn to_lines(tasks: &[Task]) -> String {
    tasks.iter().map(|turns| format!("{}\n", json!({"task": task_value(turns)}))).collect()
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

    #[test]
    fn lines_with_no_task_are_named_and_repeats_are_dropped() {
        let found = read("t.jsonl", "\"Pay.\"\n\n{}\n{\"query\": \"Pay.\"}\n".into()).unwrap();
        assert_eq!(found.tasks, [["Pay."]]);
        assert!(
            found
                .left_out
                .unwrap()
                .starts_with("No task was found in line 3 of t.jsonl. A task is a string,")
        );
        let error = read("t.jsonl", "{}\n{".into()).unwrap_err().message;
        assert!(
            error.starts_with("t.jsonl is not valid JSON, in the value that starts on line 2: "),
            "{error}"
        );
    }

    #[test]
    fn a_trace_gives_its_outermost_input_in_the_order_of_the_file() {
        let span = |trace: &str, id: &str, parent: &str, input: &str| {
            let attribute = json!({"key": "input.value", "value": {"stringValue": input}});
            json!({"traceId": trace, "spanId": id, "parentSpanId": parent, "attributes": [attribute]})
        };
        let spans =
            [span("b", "2", "1", "Inner."), span("a", "1", "1", "Loop."), span("b", "1", "", "Outer.")];
        let export = json!({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]});
        assert_eq!(read("t.json", export.to_string().into()).unwrap().tasks, [["Outer."], ["Loop."]]);
    }
}
