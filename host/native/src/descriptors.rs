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
    descriptor.iter().try_for_each(|descriptor| rustix::io::fcntl_setfd(descriptor, FdFlags::CLOEXEC))?;
    Ok(descriptor)
}
