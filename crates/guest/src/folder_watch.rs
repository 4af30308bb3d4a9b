//! One watch: an inotify queue, and the folders that it covers.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsStr;
use std::fs::{self, ReadDir};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use shutfast_protocol::{WatchEvent, WatchTarget, WatchedChange, WatchedChangeKind};

use crate::files::{
    CREATING_SUFFIX, REPLACING_SUFFIX, TEMPORARY_PREFIX, is_out_of_reach, open_listing, status_of,
};

/// The longest that reading, and then searching, keep the guest from its other work.
const MAX_TURN: Duration = Duration::from_millis(10);
const WATCHED_EVENTS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::DELETE_SELF)
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::EXCL_UNLINK)
    .union(WatchFlags::ONLYDIR);

pub(crate) struct FolderWatch {
    target: WatchTarget,
    queue: OwnedFd,
    /// Each folder's path beneath the top, by its watch descriptor.
    folders: BTreeMap<i32, PathBuf>,
    /// How many more folders it may cover.
    room: usize,
    unsearched: VecDeque<FolderSearch>,
    search: Option<(FolderSearch, ReadDir)>,
    has_started: bool,
    /// The cookie of the rename that ends an upload, and what that upload did.
    upload: Option<(u32, &'static [WatchedChangeKind])>,
    /// What has happened since the events were last taken.
    events: Vec<WatchEvent>,
}

/// A folder whose subfolders are to be watched too.
struct FolderSearch {
    path: PathBuf,
    /// What is in a new folder may have come before its watch, and so is reported when it is found.
    is_new: bool,
}

impl FolderWatch {
    pub fn begin(target: WatchTarget) -> io::Result<Self> {
        // This refuses what is not a folder that the workload can list.
        open_listing(target.path.as_ref())?;
        let queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let top = inotify::add_watch(&queue, &*target.path, WATCHED_EVENTS)?;
        let mut watch = Self {
            target,
            queue,
            folders: BTreeMap::from([(top, PathBuf::new())]),
            room: 0,
            unsearched: VecDeque::new(),
            search: None,
            has_started: false,
            upload: None,
            events: Vec::new(),
        };
        watch.search_everything();
        Ok(watch)
    }

    /// It is readable when there are changes.
    pub fn queue(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }

    pub fn folder_count(&self) -> usize {
        self.folders.len()
    }

    pub fn is_searching(&self) -> bool {
        self.search.is_some() || !self.unsearched.is_empty()
    }

    /// Takes one turn, in which it may cover `room` more folders. After an error the watch is of no use.
    pub fn advance(&mut self, room: usize) -> io::Result<()> {
        self.room = room;
        if self.has_started {
            self.read_queue()?;
        }
        self.continue_search()?;
        if !self.has_started && !self.is_searching() {
            self.has_started = true;
            self.events.push(WatchEvent::Started);
        }
        Ok(())
    }

    pub fn take_events(&mut self) -> Vec<WatchEvent> {
        std::mem::take(&mut self.events)
    }

    fn read_queue(&mut self) -> io::Result<()> {
        let deadline = Instant::now() + MAX_TURN;
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        loop {
            let mut reader = inotify::Reader::new(&self.queue, &mut buffer);
            let mut read = Vec::new();
            while read.is_empty() || !reader.is_buffer_empty() {
                let event = match reader.next() {
                    Err(Errno::AGAIN | Errno::INTR) => return Ok(()),
                    event => event?,
                };
                let name = event.file_name().map(|name| name.to_bytes().to_vec());
                read.push((event.wd(), event.events(), event.cookie(), name));
            }
            for (descriptor, flags, cookie, name) in read {
                match (self.folders.get(&descriptor), name) {
                    (Some(folder), Some(name)) => {
                        let path = folder.join(OsStr::from_bytes(&name));
                        self.handle_entry(&path, flags, cookie)?;
                    }
                    _ => self.handle_folder(descriptor, flags)?,
                }
            }
            if Instant::now() > deadline {
                return Ok(());
            }
        }
    }

    /// Handles an event about a watched folder itself, or about the whole queue.
    fn handle_folder(&mut self, descriptor: i32, flags: ReadFlags) -> io::Result<()> {
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            self.events.push(WatchEvent::Overflow);
            self.search_everything();
        }
        let is_top = self
            .folders
            .get(&descriptor)
            .is_some_and(|path| path == Path::new(""));
        if is_top && flags.intersects(ReadFlags::MOVE_SELF | ReadFlags::IGNORED) {
            return Err(Errno::NOENT.into());
        }
        if flags.contains(ReadFlags::IGNORED) {
            self.folders.remove(&descriptor);
        }
        Ok(())
    }

    fn handle_entry(&mut self, path: &Path, flags: ReadFlags, cookie: u32) -> io::Result<()> {
        use WatchedChangeKind::*;
        if self.is_temporary(path) {
            let name = path.as_os_str().as_bytes();
            if flags.contains(ReadFlags::MOVED_FROM) {
                if name.ends_with(CREATING_SUFFIX.as_bytes()) {
                    self.upload = Some((cookie, &[Created, Attributes, Modified]));
                } else if name.ends_with(REPLACING_SUFFIX.as_bytes()) {
                    self.upload = Some((cookie, &[Modified]));
                }
            }
            return Ok(());
        }
        let kinds: &[_] = match (flags - ReadFlags::ISDIR, self.upload) {
            (ReadFlags::MOVED_TO, Some((renamed, kinds))) if renamed == cookie => kinds,
            (ReadFlags::CREATE | ReadFlags::MOVED_TO, _) => &[Created],
            (ReadFlags::MOVED_FROM, _) => &[Renamed],
            (ReadFlags::DELETE, _) => &[Removed],
            (ReadFlags::ATTRIB, _) => &[Attributes],
            _ => &[Modified],
        };
        for kind in kinds {
            self.report(path, *kind);
        }
        if self.target.recursive && flags.contains(ReadFlags::ISDIR) {
            match kinds {
                [Created] => self.cover(path.into(), flags.contains(ReadFlags::CREATE))?,
                [Renamed] => self.uncover(path),
                _ => {}
            }
        }
        Ok(())
    }

    /// Whether it is a name that an upload has on its way. Linux calls a file that has no name yet `#INODE`.
    fn is_temporary(&self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().as_bytes();
        let is_inode = |digits: &[u8]| !digits.is_empty() && digits.iter().all(u8::is_ascii_digit);
        name.starts_with(TEMPORARY_PREFIX.as_bytes())
            || name.strip_prefix(b"#").is_some_and(is_inode)
                && fs::symlink_metadata(self.absolute(path)).is_err()
    }

    fn absolute(&self, path: &Path) -> PathBuf {
        Path::new(&self.target.path).join(path)
    }

    fn report(&mut self, path: &Path, kind: WatchedChangeKind) {
        let is_gone = matches!(
            kind,
            WatchedChangeKind::Removed | WatchedChangeKind::Renamed
        );
        let mut status = None;
        if self.target.with_status && !is_gone {
            status = status_of(&self.absolute(path)).ok();
        }
        let path = path.into();
        self.events
            .push(WatchEvent::Changed(Box::new(WatchedChange {
                path,
                kind,
                status,
            })));
    }

    fn search_everything(&mut self) {
        if self.target.recursive {
            let path = PathBuf::new();
            self.unsearched = VecDeque::from([FolderSearch {
                path,
                is_new: false,
            }]);
        }
    }

    /// Watches one more folder, and has it searched. One that the workload cannot list is passed over.
    fn cover(&mut self, path: PathBuf, is_new: bool) -> io::Result<()> {
        let absolute = self.absolute(&path);
        let add = || {
            open_listing(&absolute)?;
            let flags = WATCHED_EVENTS | WatchFlags::DONT_FOLLOW;
            Ok(inotify::add_watch(&self.queue, &absolute, flags)?)
        };
        let descriptor = match add() {
            Err(error) if is_out_of_reach(&error) => return Ok(()),
            added => added?,
        };
        match self.folders.insert(descriptor, path.clone()) {
            None => self.room = self.room.checked_sub(1).ok_or(Errno::NOSPC)?,
            // A search and an event have both told of it.
            Some(known) if known == path && is_new => return Ok(()),
            Some(_) => {}
        }
        self.unsearched.push_back(FolderSearch { path, is_new });
        Ok(())
    }

    /// Stops watching a folder that was moved, and those in it. It is covered again if it turns up.
    fn uncover(&mut self, moved: &Path) {
        self.folders.retain(|descriptor, path| {
            if path.starts_with(moved) {
                // This fails only if the folder has gone, and its watch with it.
                let _ = inotify::remove_watch(&self.queue, *descriptor);
            }
            !path.starts_with(moved)
        });
    }

    fn continue_search(&mut self) -> io::Result<()> {
        let deadline = Instant::now() + MAX_TURN;
        while self.is_searching() && Instant::now() < deadline {
            let Some((folder, listing)) = &mut self.search else {
                self.open_next_folder()?;
                continue;
            };
            let Some(entry) = listing.next() else {
                self.search = None;
                continue;
            };
            let entry = entry?;
            let is_new = folder.is_new;
            let path = folder.path.join(entry.file_name());
            if self.is_temporary(&path) {
                continue;
            }
            if is_new {
                self.report(&path, WatchedChangeKind::Created);
            }
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                self.cover(path, is_new)?;
            }
        }
        Ok(())
    }

    fn open_next_folder(&mut self) -> io::Result<()> {
        if let Some(folder) = self.unsearched.pop_front() {
            match open_listing(&self.absolute(&folder.path)) {
                Err(error) if is_out_of_reach(&error) => {}
                listing => self.search = Some((folder, listing?)),
            }
        }
        Ok(())
    }
}
