//! A sandbox's own narrowing of its profile's allow-list. The proxy holds it, so a change needs no new instance.

use shutfast_api::{Code, Error, Guarantee};
use shutfast_backends::{ProgramSource, capabilities_for};
use shutfast_policy::{NetworkNarrowing, Policy};
use shutfast_store::{SandboxState, Token};

use crate::errors::not_found;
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

pub(crate) fn check_new_narrowing(
    narrowing: &NetworkNarrowing,
    policy: &Policy,
    clamp: bool,
) -> Result<(), Error> {
    narrowing.check_size()?;
    check_enforceable(narrowing, policy)?;
    if !clamp {
        narrowing.check_within(&policy.network)?;
    }
    Ok(())
}

/// Fails unless all of the sandbox's traffic passes through this server's proxy.
pub(crate) fn check_enforceable(
    narrowing: &NetworkNarrowing,
    policy: &Policy,
) -> Result<(), Error> {
    if narrowing.is_empty() {
        return Ok(());
    }
    let capabilities = capabilities_for(policy);
    let cause = if !capabilities.confines || capabilities.programs == ProgramSource::Server {
        format!("it is on the `{}` back end", policy.backend)
    } else if !policy.requires(Guarantee::Network) {
        "its profile waives `network`".into()
    } else {
        return Ok(());
    };
    Err(Error::new(
        Code::Conflict,
        format!("the sandbox's network cannot be narrowed, because {cause}"),
        "do without `network` rules, or use a profile that has an allow-list",
    ))
}
