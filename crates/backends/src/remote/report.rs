//! Checks the other server's report against our policy, and turns it into ours.
//!
//! Nothing in the report can be verified from here, so the server must be one that the operator trusts.

use std::fmt::Display;

use shutfast_api::text::quoted;
use shutfast_api::{BackendName, Enforcement, Error, Feature, Guarantee, Isolation};
use shutfast_policy::{Limits, Policy};

use super::client::SandboxTerms;

pub(super) fn unsuitable(cause: impl Display) -> Error {
    let remedy = "correct the other server's profile, or choose another with remote.profile";
    Error::unavailable(format_args!("the remote server {cause}"), remedy)
}

/// Fails unless the sandbox holds all that `policy` requires, and grants no writable path and no host.
pub(super) fn check(terms: &SandboxTerms, policy: &Policy) -> Result<(), Error> {
    let report = &terms.enforcement;
    if report.isolation == Isolation::None {
        return Err(unsuitable("confines nothing"));
    }
    for &guarantee in Guarantee::ALL {
        let held = report.guarantees.get(&guarantee);
        let is_enforced = held.is_some_and(|held| held.enforced);
        let is_met = is_enforced && is_within(guarantee, &terms.limits, &policy.limits);
        if policy.requires(guarantee) && !is_met {
            return Err(unsuitable(format_args!(
                "does not hold `{guarantee}` as this policy requires"
            )));
        }
    }
    if let Some(path) = report.grants.write.first() {
        return Err(unsuitable(format_args!(
            "lets code write its host's {}, which this policy does not grant",
            quoted(path)
        )));
    }
    if let Some(host) = report.grants.hosts.first() {
        return Err(unsuitable(format_args!(
            "lets code reach {}, which this policy does not grant",
            quoted(host)
        )));
    }
    Ok(())
}

fn is_within(guarantee: Guarantee, theirs: &Limits, ours: &Limits) -> bool {
    match guarantee {
        Guarantee::Memory => theirs.memory <= ours.memory,
        Guarantee::Pids => theirs.pids <= ours.pids,
        Guarantee::Disk => theirs.disk <= ours.disk,
        Guarantee::Cpu => theirs.cpus.is_some() && theirs.cpus <= ours.cpus,
        _ => true,
    }
}

/// Our own report for a sandbox of the server at `url` that has passed [`check`].
pub(super) fn adopt(mut report: Enforcement, policy: &Policy, url: &str) -> Enforcement {
    let origin = format!(
        "this is the report of {url}, whose back end is `{}`",
        report.backend
    );
    report.caveats.insert(0, origin);
    report.backend = BackendName::Remote;
    report.isolation = if policy.waive.is_empty() {
        Isolation::Full
    } else {
        Isolation::Partial
    };
    report.waived = policy.waive.iter().copied().collect();
    report.policy_digest = policy.digest();
    // The API has no terminals.
    report
        .features
        .retain(|feature| *feature != Feature::Terminal);
    report
}
