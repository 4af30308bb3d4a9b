//! Copies what a run reports into its feed, on the way to the observer of the run's own caller.

use shutfast_api::Enforcement;
use shutfast_runtime::{Observer, OutputPause, Stream};

use crate::feed::StartedRun;
use crate::handle::RunHandle;

pub(crate) struct FeedingObserver<'a> {
    pub run: &'a RunHandle,
    pub caller: &'a mut dyn Observer,
}

impl Observer for FeedingObserver<'_> {
    fn queued(&mut self) {
        self.caller.queued();
    }

    fn started(&mut self, enforcement: &Enforcement) {
        self.run.feed.start(StartedRun {
            pid: self.run.pid(),
            enforcement: enforcement.clone(),
        });
        self.caller.started(enforcement);
    }

    fn output(&mut self, stream: Stream, bytes: &[u8]) {
        self.run.feed.push(stream, bytes);
        self.caller.output(stream, bytes);
    }

    fn pause(&mut self) -> Option<OutputPause<'_>> {
        let feed = &self.run.feed;
        if feed.is_full() {
            return Some(Box::pin(feed.wait_for_room()));
        }
        self.caller.pause()
    }

    fn wants_output_in_result(&self) -> bool {
        self.caller.wants_output_in_result()
    }
}
