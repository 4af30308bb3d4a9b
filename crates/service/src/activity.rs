//! What is running on the server now, and what it uses. Nothing here waits for a guest.

use std::cmp::Reverse;
use std::collections::HashMap;

use serde::Serialize;
use shutfast_api::{Error, Guarantee, LiveUsage, Time};
use shutfast_runtime::live_usage;
use utoipa::ToSchema;

use crate::errors::not_found;
use crate::handle::RunSummary;
use crate::oversight::Oversight;
use crate::sandbox::Sandbox;
use crate::sandboxes::SandboxInfo;

/// Each list has the busiest first.
#[derive(Serialize, ToSchema)]
pub struct ServerActivity {
    pub sandboxes: Vec<WatchedSandbox>,
    /// The runs in progress that have a fresh sandbox to themselves.
    pub fresh_runs: Vec<WatchedRun>,
}

#[derive(Serialize, ToSchema)]
pub struct WatchedSandbox {
    pub tenant: String,
    #[serde(flatten)]
    pub info: SandboxInfo,
    /// Null while it is stopped.
    pub usage: Option<LiveUsage>,
    /// Its runs in progress, oldest first.
    pub runs: Vec<RunSummary>,
}

#[derive(Serialize, ToSchema)]
pub struct WatchedRun {
    pub id: String,
    pub tenant: String,
    pub started_at: Time,
    /// It is waiting for memory or a CPU.
    pub queued: bool,
    /// Null until its program has started.
    pub usage: Option<LiveUsage>,
}

pub struct ActivityCounts {
    pub runs: usize,
    pub sandboxes: usize,
    pub running_sandboxes: usize,
}

/// Rounded, so that small changes do not reorder a list that someone is reading.
fn busyness(usage: &Option<LiveUsage>) -> Reverse<Option<(u32, u64)>> {
    Reverse(usage.as_ref().map(|usage| {
        let cpu = usage.cpu_percent.unwrap_or(0) / 25;
        (cpu, usage.memory_bytes.unwrap_or(0) >> 26)
    }))
}

fn is_of(tenant: Option<&str>, owner: &str) -> bool {
    tenant.is_none_or(|tenant| tenant == owner)
}

impl Oversight<'_> {
    /// This measures nothing.
    pub fn counts(self, tenant: Option<&str>) -> ActivityCounts {
        let tenant = self.scope(tenant);
        let sandboxes = &self.service.sandboxes;
        let own = sandboxes.matching(|sandbox| is_of(tenant, &sandbox.record.tenant));
        let running = own
            .iter()
            .filter(|each| each.state.instance().is_some() && !each.is_paused());
        let runs = sandboxes
            .runs
            .matching(|run| is_of(tenant, &run.who.tenant));
        ActivityCounts {
            runs: runs.len(),
            sandboxes: own.len(),
            running_sandboxes: running.count(),
        }
    }

    pub fn activity(self, tenant: Option<&str>) -> ServerActivity {
        self.measure(self.scope(tenant), None)
    }

    pub fn sandbox(self, id: &str) -> Result<WatchedSandbox, Error> {
        let mut found = self.measure(self.scope(None), Some(id)).sandboxes;
        found.pop().ok_or_else(|| not_found("sandbox"))
    }

    /// What the sandbox of a run in progress is using.
    pub fn usage_of_run(self, id: &str) -> Option<LiveUsage> {
        let run = self.service.runs.table.lock().get(id).cloned();
        let run = run.filter(|run| is_of(self.scope(None), &run.who.tenant))?;
        live_usage(&[run.control.usage_probe()]).pop()?
    }

    fn measure(self, tenant: Option<&str>, only_sandbox: Option<&str>) -> ServerActivity {
        let all = &self.service.sandboxes;
        let is_wanted = |sandbox: &Sandbox| {
            is_of(tenant, &sandbox.record.tenant)
                && only_sandbox.is_none_or(|id| id == sandbox.record.id)
        };
        let mut sandboxes = all.matching(is_wanted);
        sandboxes.retain(|sandbox| sandbox.state.is_created() && !sandbox.has_expired());

        let mut runs = all.runs.matching(|run| is_of(tenant, &run.who.tenant));
        runs.sort_by_key(|run| run.summary.started_at);
        let mut runs_by_sandbox = HashMap::<_, Vec<_>>::new();
        let mut fresh_runs = Vec::new();
        for run in &runs {
            match &run.summary.sandbox {
                Some(id) => runs_by_sandbox
                    .entry(id)
                    .or_default()
                    .push(run.current_summary()),
                None if only_sandbox.is_none() => fresh_runs.push(run),
                None => {}
            }
        }

        let mut probes: Vec<_> = sandboxes
            .iter()
            .map(|sandbox| Some(sandbox.state.instance()?.instance.usage_probe()))
            .collect();
        probes.extend(fresh_runs.iter().map(|run| run.control.usage_probe()));
        let mut usages = live_usage(&probes).into_iter();

        let mut activity = ServerActivity {
            sandboxes: Vec::new(),
            fresh_runs: Vec::new(),
        };
        for sandbox in &sandboxes {
            let info = all.describe(sandbox);
            let mut usage = usages.next().flatten();
            // The workspace is measured only where a limit holds it.
            if let Some((usage, enforcement)) = usage.as_mut().zip(info.enforcement.as_ref())
                && !enforcement.holds(Guarantee::Disk)
            {
                usage.disk_bytes = None;
            }
            activity.sandboxes.push(WatchedSandbox {
                tenant: sandbox.record.tenant.clone(),
                usage: usage.filter(|_| info.enforcement.is_some()),
                runs: runs_by_sandbox.remove(&info.id).unwrap_or_default(),
                info,
            });
        }
        for (run, usage) in fresh_runs.iter().zip(usages) {
            activity.fresh_runs.push(WatchedRun {
                id: run.id().into(),
                tenant: run.who.tenant.clone(),
                started_at: run.summary.started_at,
                queued: run.is_queued(),
                usage,
            });
        }
        activity
            .sandboxes
            .sort_by_key(|each| (busyness(&each.usage), each.info.created_at));
        activity
            .fresh_runs
            .sort_by_key(|each| busyness(&each.usage));
        activity
    }
}
