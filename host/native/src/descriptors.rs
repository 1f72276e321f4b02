//! Passes sockets between Bulwark and a supervisor. A socket stays in the network namespace that it was made in.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::{FdFlags, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};

const SPACE: usize = rustix::cmsg_space!(ScmRights(1));

/// Sends one byte, with the descriptor if there is one.
pub fn send(channel: &UnixStream, descriptor: Option<BorrowedFd>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut extras = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        extras.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    retry_on_intr(|| rustix::net::sendmsg(channel, &[IoSlice::new(&[0])], &mut extras, SendFlags::empty()))?;
    Ok(())
}

/// Receives one descriptor. Returns `None` if the sender sent none, or has closed the channel.
pub fn receive(channel: &UnixStream) -> io::Result<Option<OwnedFd>> {
    #[cfg(target_os = "linux")]
    let flags = RecvFlags::CMSG_CLOEXEC;
    #[cfg(not(target_os = "linux"))]
    let flags = RecvFlags::empty();
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut extras = RecvAncillaryBuffer::new(&mut space);
    retry_on_intr(|| rustix::net::recvmsg(channel, &mut [IoSliceMut::new(&mut [0])], &mut extras, flags))?;
    let descriptor = extras.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    if let Some(descriptor) = &descriptor {
        rustix::io::fcntl_setfd(descriptor, FdFlags::CLOEXEC)?;
    }
    Ok(descriptor)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn a_socket_arrives_and_is_not_inherited_by_children() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        send(&theirs, None).unwrap();
        send(&theirs, Some(listener.as_fd())).unwrap();
        drop(theirs);
        // One read may not take both bytes, or the answers would get out of step.
        assert!(receive(&ours).unwrap().is_none());
        let received = TcpListener::from(receive(&ours).unwrap().unwrap());
        assert_eq!(received.local_addr().unwrap(), listener.local_addr().unwrap());
        assert_eq!(rustix::io::fcntl_getfd(&received).unwrap(), FdFlags::CLOEXEC);
        assert!(receive(&ours).unwrap().is_none());
    }
}
