//! What a run has said and how it ended, for any number of readers, who may come and go.
//!
//! The newest output is kept for readers that come late. A reader that keeps reading misses nothing, since the
//! run waits for it. One that stalls is passed, and is later told how much it missed. No reader has a thread.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use shutfast_api::{Enforcement, Error, Outcome, RunResult};
use shutfast_runtime::Stream;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

/// How much output is kept, and so how far a reader can be behind before the run waits for it.
const MAX_HISTORY_BYTES: u64 = 1 << 20;
/// A run that waits for a reader goes on once the reader is no further behind than this.
const RESUME_BYTES: u64 = MAX_HISTORY_BYTES * 3 / 4;
/// About what a chunk costs beyond its bytes. It is counted so that tiny chunks cannot inflate the history.
const CHUNK_OVERHEAD_BYTES: u64 = 96;
/// Neighbouring chunks of one stream are read as one, until they come to this much.
const JOINED_BYTES: usize = 64 << 10;

/// A reader gets `Started`, then output, and last `Ended`. A run that never started has only `Ended`.
pub enum RunEvent {
    Started(Arc<StartedRun>),
    /// Standard output or standard error. A terminal's text is standard output.
    Output(Stream, Vec<u8>),
    /// This much output is left out at this point.
    Missed(OutputCounts),
    /// By now the run has been recorded, and is no longer listed.
    Ended(Result<RunEnding, Error>),
}

pub struct StartedRun {
    /// The guest's word for the program's id inside a persistent sandbox. It is only a label.
    pub pid: Option<u32>,
    pub enforcement: Enforcement,
}

/// The part of a result that says how the run ended.
#[derive(Clone)]
pub struct RunEnding {
    pub outcome: Outcome,
    pub exit_code: i32,
    pub signal: Option<i32>,
    pub notes: Vec<String>,
}

impl From<&RunResult> for RunEnding {
    fn from(result: &RunResult) -> Self {
        Self {
            outcome: result.outcome,
            exit_code: result.exit_code,
            signal: result.signal,
            notes: result.notes.clone(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct OutputCounts {
    pub stdout_bytes: u64,
    pub stderr_bytes: u64,
}

#[derive(Clone, Copy)]
pub struct ReaderOptions {
    /// False begins with the output that comes next.
    pub with_history: bool,
    /// How long the run waits for this reader to take a quarter of a full history, before it passes the reader.
    pub patience: Duration,
}

impl ReaderOptions {
    /// For a reader that the run waits for as long as it is there.
    pub const LOSSLESS: Self = Self {
        with_history: true,
        patience: Duration::MAX,
    };
}

impl Default for ReaderOptions {
    fn default() -> Self {
        Self {
            with_history: true,
            patience: Duration::from_secs(2),
        }
    }
}

/// A place in the output, counted from the run's start.
#[derive(Clone, Copy, Default)]
struct FeedPosition {
    chunks: u64,
    counts: OutputCounts,
}

impl FeedPosition {
    fn pass(&mut self, stream: Stream, bytes: &[u8]) {
        self.chunks += 1;
        match stream {
            Stream::Stderr => self.counts.stderr_bytes += bytes.len() as u64,
            _ => self.counts.stdout_bytes += bytes.len() as u64,
        }
    }

    /// The memory that all output up to here would take.
    fn cost(&self) -> u64 {
        self.counts.stdout_bytes + self.counts.stderr_bytes + self.chunks * CHUNK_OVERHEAD_BYTES
    }
}

struct ReaderPlace {
    position: FeedPosition,
    patience: Duration,
    /// The run does not wait for it until it has caught up.
    is_passed: bool,
}

#[derive(Default)]
struct FeedState {
    started: Option<Arc<StartedRun>>,
    ending: Option<Result<RunEnding, Error>>,
    chunks: VecDeque<(Stream, Vec<u8>)>,
    /// Where `chunks` begins and ends.
    first: FeedPosition,
    last: FeedPosition,
    readers: BTreeMap<u64, ReaderPlace>,
    readers_added: u64,
    /// Little more output can come from a cancelled run, so it waits for no reader.
    is_cancelled: bool,
}

impl FeedState {
    /// The readers that the run would wait for, and that are more than `bytes` behind.
    fn readers_behind(&mut self, bytes: u64) -> impl Iterator<Item = &mut ReaderPlace> {
        let last = self.last.cost();
        let is_cancelled = self.is_cancelled;
        let readers = self.readers.values_mut().filter(move |_| !is_cancelled);
        readers.filter(move |reader| !reader.is_passed && last - reader.position.cost() > bytes)
    }

    fn trim(&mut self) {
        let awaited = self.readers.values().filter(|reader| !reader.is_passed);
        let slowest = awaited.map(|reader| reader.position.chunks).min();
        while self.last.cost() - self.first.cost() > MAX_HISTORY_BYTES
            && slowest.is_none_or(|slowest| self.first.chunks < slowest)
            && let Some((stream, bytes)) = self.chunks.pop_front()
        {
            self.first.pass(stream, &bytes);
        }
    }

    /// `None` if the reader has had all the output that has come.
    fn read_output(&mut self, reader: u64) -> Option<RunEvent> {
        let reader = self.readers.get_mut(&reader)?;
        if reader.position.chunks < self.first.chunks {
            let had = reader.position.counts;
            reader.position = self.first;
            return Some(RunEvent::Missed(OutputCounts {
                stdout_bytes: self.first.counts.stdout_bytes - had.stdout_bytes,
                stderr_bytes: self.first.counts.stderr_bytes - had.stderr_bytes,
            }));
        }
        let index = (reader.position.chunks - self.first.chunks) as usize;
        let (stream, _) = *self.chunks.get(index)?;
        let mut joined = Vec::new();
        for (each, bytes) in self.chunks.range(index..) {
            if *each != stream || joined.len() >= JOINED_BYTES {
                break;
            }
            joined.extend_from_slice(bytes);
            reader.position.pass(stream, bytes);
        }
        if reader.position.chunks == self.last.chunks {
            reader.is_passed = false;
        }
        Some(RunEvent::Output(stream, joined))
    }
}

#[derive(Default)]
pub(crate) struct RunFeed {
    state: Mutex<FeedState>,
    grew: Notify,
    reader_moved: Notify,
}

impl RunFeed {
    pub fn start(&self, started: StartedRun) {
        self.state.lock().started = Some(Arc::new(started));
        self.grew.notify_waiters();
    }

    pub fn push(&self, stream: Stream, bytes: &[u8]) {
        if stream == Stream::Results || bytes.is_empty() {
            return;
        }
        let mut state = self.state.lock();
        state.last.pass(stream, bytes);
        state.chunks.push_back((stream, bytes.to_vec()));
        state.trim();
        drop(state);
        self.grew.notify_waiters();
    }

    pub fn end(&self, ending: Result<RunEnding, Error>) {
        self.state.lock().ending = Some(ending);
        self.grew.notify_waiters();
    }

    pub fn note_cancel(&self) {
        self.state.lock().is_cancelled = true;
        self.reader_moved.notify_waiters();
    }

    /// Whether more output must [wait for room](Self::wait_for_room).
    pub fn is_full(&self) -> bool {
        let mut state = self.state.lock();
        state.readers_behind(MAX_HISTORY_BYTES).next().is_some()
    }

    /// Waits until each reader has read on, or has been passed.
    pub async fn wait_for_room(&self) {
        let since = Instant::now();
        loop {
            let moved = self.reader_moved.notified();
            let waited = since.elapsed();
            let Some(patience) = self.pass_stalled_readers(waited) else {
                return;
            };
            // A move and a timeout both start the next round.
            drop(timeout(patience - waited, moved).await);
        }
    }

    /// Returns the least patience among the readers that the run must still wait for.
    fn pass_stalled_readers(&self, waited: Duration) -> Option<Duration> {
        let mut state = self.state.lock();
        for reader in state.readers_behind(RESUME_BYTES) {
            reader.is_passed = waited >= reader.patience;
        }
        let behind = state.readers_behind(RESUME_BYTES);
        behind.map(|reader| reader.patience).min()
    }

    /// Returns `None` if the run has ended without starting.
    pub async fn wait_for_start(&self) -> Option<Arc<StartedRun>> {
        self.wait_for(|state| {
            let is_settled = state.started.is_some() || state.ending.is_some();
            is_settled.then(|| state.started.clone())
        })
        .await
    }

    async fn wait_for<T>(&self, mut look: impl FnMut(&mut FeedState) -> Option<T>) -> T {
        loop {
            let grew = self.grew.notified();
            if let Some(found) = look(&mut self.state.lock()) {
                return found;
            }
            grew.await;
        }
    }
}

/// Reads one run's events. Dropping it does nothing to the run.
pub struct RunReader {
    feed: Arc<RunFeed>,
    number: u64,
    has_seen_start: bool,
}

impl RunReader {
    pub(crate) fn new(feed: Arc<RunFeed>, options: ReaderOptions) -> Self {
        let mut state = feed.state.lock();
        state.readers_added += 1;
        let number = state.readers_added;
        let position = match options.with_history {
            true => FeedPosition::default(),
            false => state.last,
        };
        let place = ReaderPlace {
            position,
            patience: options.patience,
            is_passed: false,
        };
        state.readers.insert(number, place);
        drop(state);
        Self {
            feed,
            number,
            has_seen_start: false,
        }
    }

    /// Reads a run that has ended. All of its standard output comes before its standard error.
    pub fn of_result(result: &RunResult, options: ReaderOptions) -> Self {
        let feed = Arc::new(RunFeed::default());
        let reader = Self::new(feed.clone(), options);
        feed.start(StartedRun {
            pid: None,
            enforcement: result.enforcement.clone(),
        });
        if options.with_history {
            for (stream, bytes) in [
                (Stream::Stdout, result.stdout_bytes()),
                (Stream::Stderr, result.stderr_bytes()),
            ] {
                for chunk in bytes.chunks(JOINED_BYTES) {
                    feed.push(stream, chunk);
                }
            }
        }
        feed.end(Ok(result.into()));
        reader
    }

    /// Waits for the next event. This never blocks, and no event is lost if the future is dropped. After
    /// `Ended` it gives `Ended` again.
    pub async fn next(&mut self) -> RunEvent {
        let look = |state: &mut FeedState| {
            if !self.has_seen_start
                && let Some(started) = &state.started
            {
                self.has_seen_start = true;
                return Some(RunEvent::Started(started.clone()));
            }
            let output = state.read_output(self.number);
            output.or_else(|| state.ending.clone().map(RunEvent::Ended))
        };
        let event = self.feed.wait_for(look).await;
        self.feed.reader_moved.notify_waiters();
        event
    }
}

impl Drop for RunReader {
    fn drop(&mut self) {
        self.feed.state.lock().readers.remove(&self.number);
        self.feed.reader_moved.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    static CHUNK: [u8; JOINED_BYTES] = [0; JOINED_BYTES];

    fn feed_and_reader() -> (Arc<RunFeed>, RunReader) {
        let feed = Arc::new(RunFeed::default());
        (feed.clone(), RunReader::new(feed, ReaderOptions::default()))
    }

    /// How many bytes of standard output the reader gets without waiting, and how many it is told that it missed.
    fn drain(reader: &RunReader) -> (u64, u64) {
        let mut read = 0;
        let mut missed = 0;
        while let Some(event) = reader.feed.state.lock().read_output(reader.number) {
            match event {
                RunEvent::Output(_, bytes) => read += bytes.len() as u64,
                RunEvent::Missed(counts) => missed += counts.stdout_bytes,
                RunEvent::Started(_) | RunEvent::Ended(_) => unreachable!(),
            }
        }
        (read, missed)
    }

    #[test]
    fn a_reader_that_reads_when_the_feed_is_full_misses_nothing() {
        let (feed, reader) = feed_and_reader();
        for _ in 0..3 {
            let mut pushed = 0;
            while !feed.is_full() {
                feed.push(Stream::Stdout, &CHUNK);
                pushed += CHUNK.len() as u64;
            }
            assert!(feed.pass_stalled_readers(Duration::ZERO).is_some());
            assert_eq!(drain(&reader), (pushed, 0));
            assert_eq!(feed.pass_stalled_readers(Duration::MAX), None);
        }
    }

    #[test]
    fn a_stalled_reader_is_passed_and_told_what_it_missed() {
        let (feed, reader) = feed_and_reader();
        for _ in 0..20 {
            feed.push(Stream::Stdout, &CHUNK);
        }
        assert_eq!(feed.pass_stalled_readers(Duration::MAX), None);
        for _ in 0..80 {
            feed.push(Stream::Stdout, &CHUNK);
            assert!(!feed.is_full());
        }
        let (read, missed) = drain(&reader);
        assert!(read <= MAX_HISTORY_BYTES);
        assert_eq!(read + missed, 100 * CHUNK.len() as u64);

        // It has caught up, so it is waited for again.
        for _ in 0..20 {
            feed.push(Stream::Stdout, &CHUNK);
        }
        assert!(feed.is_full());
    }

    #[test]
    fn a_cancelled_run_waits_for_no_reader_and_keeps_its_output() {
        let (feed, reader) = feed_and_reader();
        feed.note_cancel();
        for _ in 0..20 {
            feed.push(Stream::Stdout, &CHUNK);
        }
        assert!(!feed.is_full());
        assert_eq!(drain(&reader), (20 * CHUNK.len() as u64, 0));
    }

    #[test]
    fn tiny_chunks_with_no_reader_stay_within_the_history() {
        let feed = RunFeed::default();
        for _ in 0..100_000 {
            feed.push(Stream::Stdout, b"x");
        }
        let kept = feed.state.lock().chunks.len() as u64;
        assert_eq!(kept, MAX_HISTORY_BYTES / (CHUNK_OVERHEAD_BYTES + 1));
    }
}
