//! Stand-ins for the environment and for a service.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};

use serde_json::Value;

thread_local! {
    static VARIABLES: RefCell<BTreeMap<String, String>> = const { RefCell::new(BTreeMap::new()) };
}

pub fn var(name: &str) -> Option<String> {
    VARIABLES.with_borrow(|variables| variables.get(name).cloned())
}

/// Replaces all of this thread's variables.
pub fn set_variables(variables: &[(&str, &str)]) {
    VARIABLES.set(variables.iter().map(|&(name, value)| (name.into(), value.into())).collect());
}

pub struct Received {
    /// The method and the target, such as `GET /user`.
    pub call: String,
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

impl Received {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

pub struct Service {
    pub url: String,
    received: Receiver<Received>,
}

fn read_request(mut stream: impl BufRead) -> Received {
    let mut lines = stream.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    let call = lines.next().unwrap().trim_end_matches(" HTTP/1.1").to_owned();
    let header =
        |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into()));
    let headers: BTreeMap<String, String> = lines.filter_map(header).collect();
    let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
    Read::read_exact(&mut stream, &mut body).unwrap();
    Received { call, headers, body }
}

impl Service {
    /// Gives these statuses and bodies in order. A 429 or a 5xx asks for a retry without a wait.
    pub fn answering(replies: &[(u16, &str)]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let replies = Vec::from_iter(replies.iter().map(|&(status, body)| (status, body.to_owned())));
        let (sender, received) = channel();
        std::thread::spawn(move || {
            for ((status, body), stream) in replies.into_iter().zip(listener.incoming()) {
                let mut stream = stream.unwrap();
                sender.send(read_request(BufReader::new(&stream))).unwrap();
                let wait = if status == 429 || status >= 500 { "retry-after: 0\r\n" } else { "" };
                let head = format!("{wait}connection: close\r\ncontent-length: {}", body.len());
                stream.write_all(format!("HTTP/1.1 {status} X\r\n{head}\r\n\r\n{body}").as_bytes()).unwrap();
            }
        });
        Self { url, received }
    }

    /// Takes the requests that have come so far.
    pub fn requests(&self) -> Vec<Received> {
        self.received.try_iter().collect()
    }
}

pub fn calls(requests: &[Received]) -> Vec<&str> {
    requests.iter().map(|request| &*request.call).collect()
}
