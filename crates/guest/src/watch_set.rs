//! The watches that the host has asked for. The guest keeps them itself, with the workload's rights, so an
//! instance that is only being watched has no process, and its limits need no checks.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::BorrowedFd;

use rustix::event::PollFlags;
use shutfast_protocol::{GuestMessage, MAX_WATCHED_FOLDERS, WatchCommand, WatchEvent, WatchId};

use crate::channel::HostChannel;
use crate::files::errno;
use crate::folder_watch::FolderWatch;

/// Changes are dropped while the channel is this far behind.
const MAX_UNSENT_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(crate) struct WatchSet {
    watches: BTreeMap<WatchId, FolderWatch>,
    /// The watches whose last event was dropped.
    overflowing: BTreeSet<WatchId>,
}

impl WatchSet {
    pub fn handle(&mut self, id: WatchId, command: WatchCommand, channel: &mut HostChannel) {
        match command {
            WatchCommand::Begin(target) => match FolderWatch::begin(target) {
                Ok(watch) => drop(self.watches.insert(id, watch)),
                Err(error) => report_failure(id, &error, channel),
            },
            WatchCommand::End => {
                self.watches.remove(&id);
                self.overflowing.remove(&id);
            }
        }
    }

    /// Whether to call [`Self::advance`] again soon, even if no descriptor becomes ready.
    pub fn needs_timer(&self) -> bool {
        self.watches.values().any(FolderWatch::is_searching)
    }

    pub fn add_interests<'a>(&'a self, interests: &mut Vec<(BorrowedFd<'a>, PollFlags)>) {
        interests.extend(
            self.watches
                .values()
                .map(|watch| (watch.queue(), PollFlags::IN)),
        );
    }

    /// Sends the changes that have come, and ends the watches that have failed.
    pub fn advance(&mut self, channel: &mut HostChannel) {
        let mut covered: usize = self.watches.values().map(FolderWatch::folder_count).sum();
        self.watches.retain(|id, watch| {
            let others = covered - watch.folder_count();
            let advanced = watch.advance(MAX_WATCHED_FOLDERS.saturating_sub(covered));
            for event in watch.take_events() {
                if matches!(event, WatchEvent::Started) || channel.unsent_bytes() < MAX_UNSENT_BYTES
                {
                    self.overflowing.remove(id);
                    channel.send(*id, GuestMessage::Watch(event));
                } else if self.overflowing.insert(*id) {
                    channel.send(*id, GuestMessage::Watch(WatchEvent::Overflow));
                }
            }
            covered = others;
            match &advanced {
                Ok(()) => covered += watch.folder_count(),
                Err(error) => report_failure(*id, error, channel),
            }
            advanced.is_ok()
        });
    }
}

fn report_failure(id: WatchId, error: &io::Error, channel: &mut HostChannel) {
    let errno = errno(error).raw_os_error();
    channel.send(id, GuestMessage::Watch(WatchEvent::Failed { errno }));
}
