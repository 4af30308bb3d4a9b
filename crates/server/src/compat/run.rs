//! A run for a client that knows nothing of approvals, and so is kept waiting for the person.

use std::time::Duration;

use shutfast_api::{Error, HumanDuration, RunResult};
use shutfast_policy::LimitChanges;
use shutfast_service::{RunHandle, RunRequest};

use super::session::CompatSession;

/// How long to wait for a person, when the client waits five minutes or sets no limit.
pub(super) const DEFAULT_APPROVAL_TIMEOUT: HumanDuration = HumanDuration(Duration::from_secs(240));

impl CompatSession {
    /// Runs a request to its end. `timeout` is lowered to the sandbox's own. If no one decides within
    /// `approval_timeout`, or the caller hangs up, the approval is withdrawn.
    pub async fn run(
        &self,
        mut request: RunRequest,
        timeout: Option<HumanDuration>,
        approval_timeout: HumanDuration,
    ) -> Result<RunResult, Error> {
        let timeout = match (timeout, self.info.limits) {
            (Some(asked), Some(limits)) => Some(asked.min(limits.timeout)),
            _ => None,
        };
        request.limits = Some(LimitChanges {
            timeout,
            ..LimitChanges::default()
        });
        let run = RunHandle::new(
            self.files.who.clone(),
            Some(self.files.sandbox.clone()),
            false,
        )?;
        let outcome = self.files.app.hold_run(run, request, None).await?;
        outcome.result(approval_timeout).await
    }
}
