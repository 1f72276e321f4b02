//! Passes descriptors between Bulwark and a supervisor or a template.
//! A socket stays in the network namespace that it was made in.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use bulwark_clock::FORK_DESCRIPTORS;
use rustix::io::{FdFlags, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};

const SPACE: usize = rustix::cmsg_space!(ScmRights(FORK_DESCRIPTORS));

/// Sends one byte, with the descriptors if there are any.
pub fn send(channel: &UnixStream, descriptors: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut extras = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        extras.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    retry_on_intr(|| rustix::net::sendmsg(channel, &[IoSlice::new(&[0])], &mut extras, SendFlags::empty()))?;
    Ok(())
}

/// Receives the descriptors of one byte. There are none if the sender has closed the channel.
pub fn receive(channel: &UnixStream) -> io::Result<Vec<OwnedFd>> {
    #[cfg(target_os = "linux")]
    let flags = RecvFlags::CMSG_CLOEXEC;
    #[cfg(not(target_os = "linux"))]
    let flags = RecvFlags::empty();
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut extras = RecvAncillaryBuffer::new(&mut space);
    retry_on_intr(|| rustix::net::recvmsg(channel, &mut [IoSliceMut::new(&mut [0])], &mut extras, flags))?;
    let mut all = Vec::new();
    for message in extras.drain() {
        if let RecvAncillaryMessage::ScmRights(descriptors) = message {
            all.extend(descriptors);
        }
    }
    all.iter().try_for_each(|descriptor| rustix::io::fcntl_setfd(descriptor, FdFlags::CLOEXEC))?;
    Ok(all)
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
        send(&theirs, &[]).unwrap();
        send(&theirs, &[listener.as_fd()]).unwrap();
        drop(theirs);
        // One read may not take both bytes, or the answers would get out of step.
        assert!(receive(&ours).unwrap().is_empty());
        let received = TcpListener::from(receive(&ours).unwrap().remove(0));
        assert_eq!(received.local_addr().unwrap(), listener.local_addr().unwrap());
        assert_eq!(rustix::io::fcntl_getfd(&received).unwrap(), FdFlags::CLOEXEC);
        assert!(receive(&ours).unwrap().is_empty());
    }
}
