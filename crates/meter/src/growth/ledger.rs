//! Works out from a file's size and times how much of it a sandbox added.

use std::collections::HashMap;

use rustix::fs::{Statx, StatxFlags, StatxTimestamp};

use super::timeline::{Timeline, Timestamp};
use crate::open_files::{FileId, file_id};
use crate::tree::MIN_FILE_BYTES;

/// An unchanged file is remembered only from this size, so that a large tree takes little memory.
const MIN_REMEMBERED_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy)]
struct LedgerEntry {
    size: u64,
    added: u64,
}

/// The files that one scan has seen.
#[derive(Default)]
pub(super) struct Ledger {
    entries: HashMap<FileId, LedgerEntry>,
    /// Older files that have changed, and whose size before that is not known.
    unexplained: Vec<(FileId, Timestamp)>,
    pub added: u64,
    /// The part of `added` in files that have changed since `recent_since`.
    pub added_recently: u64,
    recent_since: Timestamp,
}

impl Ledger {
    pub fn new(recent_since: Timestamp) -> Self {
        Self {
            recent_since,
            ..Self::default()
        }
    }

    pub fn has(&self, id: FileId) -> bool {
        self.entries.contains_key(&id)
    }

    pub fn record(&mut self, file: &Statx, previous: &Self, timeline: &Timeline) {
        let id = file_id(file);
        if self.has(id) {
            return;
        }
        let size = (file.stx_blocks * 512).max(MIN_FILE_BYTES);
        let changed_at = change_time(file);
        let is_changed = timeline.was_active_at(changed_at);
        let added = match previous.entries.get(&id) {
            _ if is_new(file, timeline) => size,
            Some(before) if is_changed => (before.added + size).saturating_sub(before.size),
            Some(before) => before.added.min(size),
            None if is_changed => {
                self.unexplained.push((id, changed_at));
                0
            }
            None if size < MIN_REMEMBERED_BYTES => return,
            None => 0,
        };
        self.entries.insert(id, LedgerEntry { size, added });
        self.count(added, changed_at);
    }

    /// Takes the unexplained files to have grown by `bytes` in all, as far as their sizes allow.
    pub fn attribute(&mut self, mut bytes: u64) {
        for (id, changed_at) in std::mem::take(&mut self.unexplained) {
            let Some(entry) = self.entries.get_mut(&id) else {
                continue;
            };
            let share = entry.size.min(bytes);
            entry.added = share;
            bytes -= share;
            self.count(share, changed_at);
        }
    }

    pub fn count(&mut self, added: u64, changed_at: Timestamp) {
        self.added += added;
        if changed_at >= self.recent_since {
            self.added_recently += added;
        }
    }
}

/// Unlike the modification time, a workload cannot set this.
pub(super) fn change_time(file: &Statx) -> Timestamp {
    timestamp(file.stx_ctime)
}

fn is_new(file: &Statx, timeline: &Timeline) -> bool {
    let has_birth_time = file.stx_mask & StatxFlags::BTIME.bits() != 0;
    has_birth_time && timeline.was_active_at(timestamp(file.stx_btime))
}

fn timestamp(time: StatxTimestamp) -> Timestamp {
    Timestamp::from(time.tv_sec) * 1_000_000_000 + Timestamp::from(time.tv_nsec)
}
