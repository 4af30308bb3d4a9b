//! The other server's sandbox that stands behind one instance.

use std::time::Duration;

use parking_lot::Mutex;
use shutfast_api::{Enforcement, Error, HumanDuration};

use super::client::RemoteClient;

/// How soon the other server removes a sandbox whose lease is not renewed, as after a crash here.
pub(super) const LEASE_TTL: HumanDuration = HumanDuration(Duration::from_secs(120));

pub(super) struct RemoteLease {
    pub client: RemoteClient,
    /// The sandbox's id on the other server.
    pub sandbox: String,
    /// The sandbox's report when it was verified, which every later one must equal.
    pub verified_report: Enforcement,
    pub run_timeout: HumanDuration,
    /// Why the sandbox can no longer be used.
    pub fault: Mutex<Option<String>>,
}

impl RemoteLease {
    pub fn renew(&self) -> Result<(), Error> {
        self.client.extend_sandbox(&self.sandbox, LEASE_TTL)
    }

    /// Whether a run's report says what the sandbox's said when it was verified.
    pub fn is_as_verified(&self, run_report: &Enforcement) -> bool {
        // These describe the run, not the sandbox.
        let report = Enforcement {
            warm: self.verified_report.warm,
            cpu_time: self.verified_report.cpu_time.clone(),
            ..run_report.clone()
        };
        report == self.verified_report
    }

    /// Keeps only the first fault, since later ones follow from it.
    pub fn record_fault(&self, cause: &str) {
        self.fault.lock().get_or_insert_with(|| cause.into());
    }
}
