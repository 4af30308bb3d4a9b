//! What the guest prepares for a program before it starts it.

use std::os::fd::BorrowedFd;

/// Where and how a program starts.
#[derive(Clone, Copy)]
pub(crate) struct ProgramSetup<'a> {
    pub stdio: [BorrowedFd<'a>; 3],
    pub terminal: bool,
    /// The mark by which the program's descendants are found.
    pub tag: u64,
    /// The guest itself executes nothing but the shell, so a program that is a link to /proc/self/exe
    /// gets the shell's binary and not ours.
    pub through_shell: bool,
}
