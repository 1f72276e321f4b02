//! A service on loopback that stands for a real one.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

pub struct Upstream {
    pub url: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Upstream {
    /// `answer` gets the whole request and its number, and gives a status with any header lines, and a body of JSON.
    pub fn start(answer: impl Fn(&str, usize) -> (&'static str, String) + Send + 'static) -> Self {
        let (listener, requests) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Vec::new())));
        let upstream =
            Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: requests.clone() };
        std::thread::spawn(move || {
            for stream in listener.incoming() {
                let (mut stream, mut request) = (BufReader::new(stream.unwrap()), String::new());
                while stream.read_line(&mut request).unwrap() > 2 {}
                let length =
                    request.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
                stream.by_ref().take(length.unwrap_or(0)).read_to_string(&mut request).unwrap();
                let mut requests = requests.lock().unwrap();
                let (head, body) = answer(&request, requests.len());
                requests.push(request);
                let framing = format!("content-type: application/json\r\ncontent-length: {}", body.len());
                let _ = write!(stream.get_mut(), "HTTP/1.1 {head}\r\n{framing}\r\n\r\n{body}");
            }
        });
        upstream
    }

    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}
