//! A tracer's list of the processes that it traces, kept in a file so that reading it never waits for the tracer.
//!
//! The file is an array of slots. Each holds a process id, or 0 if it is free.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::MemfdFlags;
use rustix::process::Pid;

const SLOT_BYTES: usize = size_of::<i32>();

/// The ids that a roster's file holds now.
pub(crate) fn read(file: &File) -> io::Result<Vec<i32>> {
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    file.read_exact_at(&mut bytes, 0)?;
    let (slots, _) = bytes.as_chunks::<SLOT_BYTES>();
    let ids = slots.iter().map(|slot| i32::from_ne_bytes(*slot));
    Ok(ids.filter(|id| *id > 0).collect())
}

/// The tracer's handle for writing the list.
pub struct Roster {
    file: File,
    slots: HashMap<Pid, usize>,
    free: Vec<usize>,
}

impl Roster {
    pub fn new() -> io::Result<Self> {
        let file = rustix::fs::memfd_create(c"roster", MemfdFlags::CLOEXEC)?.into();
        Ok(Self {
            file,
            slots: HashMap::new(),
            free: Vec::new(),
        })
    }

    pub fn has(&self, process: Pid) -> bool {
        self.slots.contains_key(&process)
    }

    pub fn ids(&self) -> impl Iterator<Item = Pid> {
        self.slots.keys().copied()
    }

    pub fn add(&mut self, process: Pid) -> io::Result<()> {
        let slot = self.free.pop().unwrap_or(self.slots.len());
        self.slots.insert(process, slot);
        self.write(slot, process.as_raw_pid())
    }

    pub fn remove(&mut self, process: Pid) -> io::Result<()> {
        let Some(slot) = self.slots.remove(&process) else {
            return Ok(());
        };
        self.free.push(slot);
        self.write(slot, 0)
    }

    fn write(&self, slot: usize, id: i32) -> io::Result<()> {
        self.file
            .write_all_at(&id.to_ne_bytes(), (slot * SLOT_BYTES) as u64)
    }
}

impl AsFd for Roster {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
