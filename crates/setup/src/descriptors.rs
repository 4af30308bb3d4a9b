//! Finds the descriptors of a message by name, and not by position.

use std::fmt::Debug;
use std::io;
use std::os::fd::OwnedFd;

/// The descriptors that came with a message.
pub struct Named<N>(Vec<(N, OwnedFd)>);

impl<N: Copy + Debug + PartialEq> Named<N> {
    pub fn new(names: Vec<N>, fds: Vec<OwnedFd>) -> io::Result<Self> {
        if names.len() != fds.len() {
            return Err(io::Error::other(
                "descriptors and their names differ in number",
            ));
        }
        Ok(Self(names.into_iter().zip(fds).collect()))
    }

    /// Takes every descriptor of this name, in the order in which they were sent.
    pub fn take_all(&mut self, wanted: N) -> Vec<OwnedFd> {
        let taken = self.0.extract_if(.., |(name, _)| *name == wanted);
        taken.map(|(_, fd)| fd).collect()
    }

    /// Takes the one descriptor of this name.
    pub fn take(&mut self, name: N) -> io::Result<OwnedFd> {
        match <[OwnedFd; 1]>::try_from(self.take_all(name)) {
            Ok([fd]) => Ok(fd),
            Err(_) => Err(io::Error::other(format!(
                "not exactly one {name:?} was sent"
            ))),
        }
    }
}
