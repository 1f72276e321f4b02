//! Reads and writes server-sent events.

pub const CONTENT_TYPE: &str = "text/event-stream";

/// Returns what follows `data:` in a line, with any space and line end.
pub fn data(line: &[u8]) -> Option<&[u8]> {
    line.strip_prefix(b"data:")
}

/// Yields the data of each `data:` line. Model APIs and MCP put a whole message on each.
pub fn data_lines(stream: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    stream.split(|byte| *byte == b'\n').filter_map(data)
}

/// Returns the first line of the last event, such as `data: [DONE]`.
pub fn ending(stream: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(stream).replace("\r\n", "\n");
    Some(text.trim_end().rsplit("\n\n").next()?.lines().next()?.into())
}

/// Writes one event. Its name must be one line.
pub fn encode(name: Option<&str>, data: &str) -> String {
    let name = name.map(|name| format!("event: {name}\n")).unwrap_or_default();
    let lines = data.split('\n').map(|line| format!("data: {}\n", line.trim_end_matches('\r')));
    name + &lines.collect::<String>() + "\n"
}

/// Reads a whole stream as names and data. Returns `None` if an event has more, which [`encode`] would lose.
pub fn decode(stream: &str) -> Option<Vec<(Option<String>, String)>> {
    let event = |frame: &str| {
        let (name, rest) = frame.strip_prefix("event: ").and_then(|rest| rest.split_once('\n')).unzip();
        let lines = rest.unwrap_or(frame).split('\n').map(|line| line.strip_prefix("data: "));
        Some((name.map(String::from), lines.collect::<Option<Vec<_>>>()?.join("\n")))
    };
    let stream = stream.replace("\r\n", "\n");
    stream.strip_suffix("\n\n")?.split("\n\n").filter(|frame| !frame.starts_with(':')).map(event).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_data_line_is_a_message() {
        let lines: Vec<_> = data_lines(b"event: a\r\ndata: 1\r\n\r\n: data: no\ndata:2").collect();
        assert_eq!(lines, [&b" 1\r"[..], b"2"]);
    }

    #[test]
    fn a_stream_ends_with_the_first_line_of_its_last_event() {
        assert_eq!(ending(b"data: a\r\n\r\nevent: stop\r\ndata: {}\r\n\r\n").unwrap(), "event: stop");
        assert_eq!(ending(b"\n\n"), None);
    }

    #[test]
    fn what_is_written_is_read_back() {
        let stream = encode(Some("delta"), "a\r\nb") + ": ping\n\n" + &encode(None, "");
        assert_eq!(stream, "event: delta\ndata: a\ndata: b\n\n: ping\n\ndata: \n\n");
        assert_eq!(decode(&stream).unwrap(), [(Some("delta".into()), "a\nb".into()), (None, String::new())]);
    }

    #[test]
    fn a_stream_that_cannot_be_written_again_is_not_decoded() {
        for stream in ["id: 1\ndata: a\n\n", "retry: 5\n\n", "data:a\n\n", "data: a\n"] {
            assert_eq!(decode(stream), None, "{stream}");
        }
    }
}
