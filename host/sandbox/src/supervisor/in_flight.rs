//! Asks the kernel whether TCP still has bytes to deliver.
//!
//! Loopback usually delivers a byte within the call that sends it. But it drops a segment when a buffer is full,
//! and sends it again on a real timer. Meanwhile both ends wait, and a virtual clock must not jump.

use std::collections::BTreeMap;

use rustix::net::{AddressFamily, SocketType, netlink, socket};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const REQUEST_ALL: u16 = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
/// The attribute that holds a `tcp_info`.
const INET_DIAG_INFO: u16 = 2;
/// A bit for each state in which a socket has a peer: all but TIME_WAIT, CLOSE and LISTEN.
const CONNECTED_STATES: u32 = 0xfff & !(1 << 6 | 1 << 7 | 1 << 10);
const HEADER_BYTES: usize = 16;
/// The size of an `inet_diag_msg`, after which its attributes come.
const SOCKET_BYTES: usize = 72;

/// One end of a connection.
#[derive(Debug, Clone, Copy)]
struct End {
    /// All that its program has written.
    written: u64,
    received: u64,
    /// Whether it holds bytes that its program has not read, and so is not waiting for more.
    has_unread: bool,
}

/// Each end, by its own port and its peer's.
type Ends = BTreeMap<(u16, u16), End>;

fn at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

/// Reads an `inet_diag_msg` and its `tcp_info`.
fn read_end(message: &[u8]) -> Option<((u16, u16), End)> {
    let mut attribute = message.get(SOCKET_BYTES..)?;
    while u16::from_ne_bytes(at(attribute, 2)?) != INET_DIAG_INFO {
        attribute =
            attribute.get(usize::from(u16::from_ne_bytes(at(attribute, 0)?)).max(4).next_multiple_of(4)..)?;
    }
    let count = |offset| at(&attribute[4..], offset).map(u64::from_ne_bytes);
    let (received, sent, sent_again) = (count(128)?, count(200)?, count(208)?);
    let written = sent - sent_again + u64::from(u32::from_ne_bytes(at(&attribute[4..], 144)?));
    let ports = (u16::from_be_bytes(at(message, 4)?), u16::from_be_bytes(at(message, 6)?));
    Some((ports, End { written, received, has_unread: u32::from_ne_bytes(at(message, 56)?) > 0 }))
}

fn list_ends(family: i32, ends: &mut Ends) -> std::io::Result<()> {
    // This is a netlink header and an `inet_diag_req_v2`, whose 48 last bytes name no socket in particular.
    let mut request = 72u32.to_ne_bytes().to_vec();
    request.extend([SOCK_DIAG_BY_FAMILY, REQUEST_ALL, 0, 0, 0, 0].map(u16::to_ne_bytes).concat());
    request.extend([family as u8, libc::IPPROTO_TCP as u8, 1 << (INET_DIAG_INFO - 1), 0]);
    request.extend(CONNECTED_STATES.to_ne_bytes().into_iter().chain([0; 48]));
    let (kernel, mut buffer) =
        (socket(AddressFamily::NETLINK, SocketType::RAW, Some(netlink::SOCK_DIAG))?, [0; 1 << 15]);
    rustix::io::write(&kernel, &request)?;
    loop {
        let read = rustix::io::read(&kernel, &mut buffer)?;
        let mut rest = &buffer[..read];
        while let Some(length) = at(rest, 0).map(u32::from_ne_bytes) {
            // Any other kind of message is the end of the list, or an error.
            if at(rest, 4).map(u16::from_ne_bytes) != Some(SOCK_DIAG_BY_FAMILY) {
                return Ok(());
            }
            ends.extend(rest.get(HEADER_BYTES..length as usize).and_then(read_end));
            rest = rest.get((length as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn any_in_flight(ends: &Ends, is_own_port: impl Fn(u16) -> bool) -> bool {
    ends.iter().filter(|((port, peer), _)| is_own_port(*port) || is_own_port(*peer)).any(
        |((port, peer), sender)| {
            ends.get(&(*peer, *port))
                .is_some_and(|receiver| !receiver.has_unread && sender.written > receiver.received)
        },
    )
}

/// Whether a connection to one of these ports has bytes that were written, and have not reached a waiting reader.
pub fn has_bytes_in_flight(is_own_port: impl Fn(u16) -> bool) -> bool {
    let mut ends = Ends::new();
    for family in [libc::AF_INET, libc::AF_INET6] {
        // A kernel may lack IPv6, or these reports.
        let _ = list_ends(family, &mut ends);
    }
    any_in_flight(&ends, is_own_port)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn bytes_are_in_flight_only_until_they_arrive() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let mut server = listener.accept().unwrap().0;
        client.write_all(b"hello").unwrap();
        server.read_exact(&mut [0; 5]).unwrap();
        let (mut ends, port) = (Ends::new(), listener.local_addr().unwrap().port());
        list_ends(libc::AF_INET, &mut ends).unwrap();
        assert!(!any_in_flight(&ends, |one| one == port));

        let sender = ends.get_mut(&(client.local_addr().unwrap().port(), port)).unwrap();
        assert_eq!(sender.written, 5);
        sender.written += 1;
        assert!(any_in_flight(&ends, |one| one == port) && !any_in_flight(&ends, |_| false));
    }
}
