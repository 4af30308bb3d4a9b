//! A sandbox's own narrowing of its profile's allow-list. The proxy holds it, so a change needs no new instance.

use shutfast_api::Error;
use shutfast_policy::NetworkNarrowing;
use shutfast_store::{SandboxState, Token};

use crate::errors::not_found;
use crate::narrowing_checks::check_new_narrowing;
use crate::sandboxes::{SandboxInfo, Sandboxes};

impl Sandboxes {
    /// Replaces the sandbox's narrowing. An open connection that it no longer permits carries nothing more.
    /// An entry of `allow` that the profile does not have is refused, or with `clamp` has no effect.
    pub fn set_network(
        &self,
        who: &Token,
        id: &str,
        narrowing: NetworkNarrowing,
        clamp: bool,
    ) -> Result<SandboxInfo, Error> {
        let sandbox = self.find(who, id)?;
        // A sandbox whose rules can no longer be held has no policy until they are cleared.
        if narrowing != NetworkNarrowing::default() {
            let (_, policy) = sandbox.policy(&self.settings.get())?;
            check_new_narrowing(&narrowing, &policy, clamp)?;
        }
        let recording = sandbox.recording.lock();
        if sandbox.state.state() == SandboxState::Removed {
            return Err(not_found("sandbox"));
        }
        self.store
            .set_sandbox_network(id, &self.owner, &narrowing, who.actor())?;
        *sandbox.network.write() = narrowing;
        drop(recording);
        Ok(self.describe(&sandbox))
    }
}
