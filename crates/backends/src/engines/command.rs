//! A running command of an engine, with its output kept in memory.

use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::FileExt;
use std::process::{Child, ExitStatus};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::process::{Pid, PidfdFlags};
use shutfast_api::text::quoted;
use shutfast_sys::is_ready;

const MAX_ANSWER_BYTES: u64 = 4 << 20;

/// A command that has been started. It is killed if it is dropped.
pub(super) struct RunningCommand {
    pub child: Child,
    pub errors: File,
}

/// A file for a command's output. It cannot grow, so a command that never stops printing fails instead.
pub(super) fn memory_file() -> io::Result<File> {
    let file = File::from(rustix::fs::memfd_create(
        c"engine",
        MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
    )?);
    file.set_len(MAX_ANSWER_BYTES)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::GROW)?;
    Ok(file)
}

pub(super) fn contents(mut file: &File) -> io::Result<String> {
    let mut bytes = vec![0; file.stream_position()?.min(MAX_ANSWER_BYTES) as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

impl RunningCommand {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Returns `None` if it is still running.
    pub fn wait(&mut self, timeout: Duration) -> io::Result<Option<ExitStatus>> {
        if self.child.try_wait()?.is_none() {
            let handle =
                rustix::process::pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty())?;
            is_ready(handle, PollFlags::IN, timeout)?;
        }
        self.child.try_wait()
    }

    /// The last line that it wrote to standard error.
    pub fn error_text(&self) -> io::Error {
        let said = match contents(&self.errors) {
            Ok(said) => said,
            Err(error) => return error,
        };
        let last = said
            .lines()
            .map(str::trim)
            .rfind(|line| !line.is_empty() && !line.contains("--help"));
        io::Error::other(last.map_or("it gave no reason".into(), quoted))
    }
}

impl Drop for RunningCommand {
    fn drop(&mut self) {
        if let Err(error) = self.child.kill().and_then(|()| self.child.wait()) {
            eprintln!(
                "shutfast: could not end process {}: {error}",
                self.child.id()
            );
        }
    }
}
