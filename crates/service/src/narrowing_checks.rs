//! Whether a sandbox's own network rules can be held under its policy.

use shutfast_api::{Code, Error, Guarantee};
use shutfast_backends::{ProgramSource, capabilities_for};
use shutfast_policy::{NetworkNarrowing, Policy};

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
