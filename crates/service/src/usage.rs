//! What a tenant's sandbox is using, now and lately. No guest is asked, and no sandbox is started or resumed.

use std::time::Duration;

use shutfast_api::{Error, LiveUsage, Time};
use shutfast_runtime::live_usage;
use shutfast_store::Token;

use crate::sandbox::Sandbox;
use crate::sandboxes::Sandboxes;

pub(crate) const SAMPLE_INTERVAL: Duration = Duration::from_secs(5);

impl Sandboxes {
    /// This can take half a second, since a rate needs two measurements.
    pub fn usage(&self, who: &Token, id: &str) -> Result<LiveUsage, Error> {
        let sandbox = self.find(who, id)?;
        let _permit = self.quotas.begin_file_call(who)?;
        Ok(measure(&sandbox))
    }

    /// The samples from `start` to `end`, oldest first. This takes one too.
    pub fn usage_history(
        &self,
        who: &Token,
        id: &str,
        start: Option<Time>,
        end: Option<Time>,
    ) -> Result<Vec<LiveUsage>, Error> {
        self.usage(who, id)?;
        let is_wanted = |sample: &&LiveUsage| {
            start.is_none_or(|start| sample.measured_at >= start)
                && end.is_none_or(|end| sample.measured_at <= end)
        };
        let sandbox = self.find(who, id)?;
        Ok(sandbox.usage.matching(is_wanted))
    }

    /// Samples each sandbox that has a run or a call in progress. The others' monitors are left asleep.
    pub(crate) fn sample_usage(&self) {
        let busy = self.matching(|sandbox| sandbox.unused_for().is_none() && !sandbox.is_paused());
        let probes: Vec<_> = busy
            .iter()
            .map(|sandbox| Some(sandbox.state.instance()?.instance.usage_probe()))
            .collect();
        for (sandbox, usage) in busy.iter().zip(live_usage(&probes)) {
            if let Some(usage) = usage {
                sandbox.usage.add(&usage);
            }
        }
    }
}

fn measure(sandbox: &Sandbox) -> LiveUsage {
    let current = sandbox.state.instance();
    let current = current.filter(|current| current.instance.is_alive());
    let is_held = current.as_ref().is_some_and(|it| it.instance.is_paused());
    let probe = current.map(|current| current.instance.usage_probe());
    let is_stopped = probe.is_none();
    let measured = live_usage(&[probe]).pop().flatten();
    // If a running sandbox could not be measured in time, its figures are unknown rather than zero.
    let mut usage = measured.unwrap_or_else(|| LiveUsage {
        measured_at: Time::now(),
        cpu_ms: is_stopped.then_some(0),
        cpu_percent: is_stopped.then_some(0),
        memory_bytes: is_stopped.then_some(0),
        disk_bytes: None,
        process_count: is_stopped.then_some(0),
        processes: Vec::new(),
    });
    // A rate is taken since the last measurement, which may have come before the pause.
    if is_held {
        usage.cpu_percent = Some(0);
    }
    sandbox.usage.add(&usage);
    usage
}
