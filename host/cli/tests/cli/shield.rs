//! `shield`, as far as cargo alone can test it. The tests in `tests/shield/` go further.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;

use bulwark_testkit::{Scratch, fault, must};
use serde_json::json;

use crate::{apply_latest_patch, bulwark, command};

fn proven() -> Scratch {
    proven_at("https://api.test")
}

fn proven_at(url: &str) -> Scratch {
    let folder = Scratch::puppet(
        json!([must(&format!("GET {url}/items"))]),
        &fault("busy", "items", "times = 1", "{ do = 'respond', status = 503 }"),
    );
    folder.edit("https://api.test", url);
    bulwark(&folder, "fix --slo 0.8 --trials 5").expect(0);
    apply_latest_patch(&folder);
    folder
}

/// The status.
fn ask(address: &str, route: &str, body: &str) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    write!(
        stream,
        "{route} HTTP/1.1\r\nconnection: close\r\nbulwark-run: job\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
    .unwrap();
    stream.read_to_string(&mut response).unwrap();
    response.split(' ').nth(1).unwrap().into()
}

#[test]
fn the_proven_fix_outlasts_a_real_outage() {
    let service = TcpListener::bind("127.0.0.1:0").unwrap();
    let folder = proven_at(&format!("http://{}", service.local_addr().unwrap()));
    std::thread::spawn(move || {
        for status in [503, 200] {
            let (mut stream, _) = service.accept().unwrap();
            BufReader::new(&stream)
                .lines()
                .take_while(|line| !line.as_ref().unwrap().is_empty())
                .for_each(drop);
            write!(stream, "HTTP/1.1 {status} \r\nconnection: close\r\ncontent-length: 2\r\n\r\n{{}}")
                .unwrap();
        }
    });
    let mut shield = command(&folder, "shield --require-proof --listen 127.0.0.1:0")
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let banner = BufReader::new(shield.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let requests = [
        ("GET /services/api/items", ""),
        ("POST /runs", r#"{"id": "job"}"#),
        ("GET /services/api/items", ""),
        ("GET /services/api/admin", ""),
        ("POST /runs/job/close", ""),
    ];
    let statuses = requests.map(|(route, body)| ask(banner.rsplit('/').next().unwrap(), route, body));
    shield.kill().and_then(|()| shield.wait()).unwrap();
    assert_eq!(statuses, ["410", "201", "200", "403", "200"]);
}

#[test]
fn a_fix_that_has_changed_since_its_proof_is_refused() {
    let folder = proven();
    folder.edit("use = \"backoff\"", "use = \"fresh-read\"\n\n[[fixes]]\nuse = \"backoff\"");
    assert!(
        bulwark(&folder, "shield --listen 127.0.0.1:0")
            .expect(2)
            .stderr
            .contains("the proof is of the fixes [backoff]")
    );
}
