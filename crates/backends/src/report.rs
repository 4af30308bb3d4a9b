//! The parts of a report that every confining back end on this machine or in a cluster fills in alike.

use shutfast_api::{BackendName, Enforcement, Grants, Guarantee, Held, Isolation};
use shutfast_policy::Policy;

pub(crate) const MEASURED_DISK_CAVEAT: &str = "disk use in host folders is measured from outside: a workload can \
     overshoot briefly, and can hide deleted files that it still holds";

/// A report with no caveat, feature, grant or workspace yet. `held` says how each guarantee is held.
pub(crate) fn base_report(
    backend: BackendName,
    policy: &Policy,
    held: impl Fn(Guarantee) -> Held,
) -> Enforcement {
    let isolation = if policy.waive.is_empty() {
        Isolation::Full
    } else {
        Isolation::Partial
    };
    Enforcement {
        backend,
        isolation,
        waived: policy.waive.iter().copied().collect(),
        caveats: Vec::new(),
        policy_digest: policy.digest(),
        guarantees: Guarantee::ALL
            .iter()
            .map(|guarantee| (*guarantee, held(*guarantee)))
            .collect(),
        cpu_time: None,
        cpu_sharing: None,
        features: Vec::new(),
        grants: Grants::default(),
        workspace: String::new(),
        warm: false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use shutfast_api::Mechanism;

    use super::*;

    #[test]
    fn mechanisms_round_trip_whether_or_not_they_are_known() {
        let names = [
            "warden",
            "own host uid",
            "runtime runsc",
            " Landlock",
            "newer",
        ];
        let stored = json!({"enforced": true, "strength": "kernel", "by": names});
        let held: Held = serde_json::from_value(stored.clone()).unwrap();
        let known = [
            Mechanism::Tracer,
            Mechanism::OwnHostUid,
            Mechanism::runtime("runsc"),
        ];
        assert_eq!(held.by[..3], known);
        assert_eq!(serde_json::to_value(held).unwrap(), stored);
    }

    #[test]
    fn a_traced_sandbox_shares_its_user_unless_it_has_its_own_uid() {
        let shares = |processes: Mechanism, has_own_uid| {
            let held = |guarantee| match guarantee {
                Guarantee::Processes => Held::by_kernel([processes.clone()]),
                Guarantee::Privileges => Held::by_kernel([Mechanism::NoNewPrivs])
                    .and_if(has_own_uid, Mechanism::OwnHostUid),
                _ => Held::NOT,
            };
            base_report(BackendName::Auto, &Policy::default(), held).shares_its_user()
        };
        assert!(shares(Mechanism::Tracer, false));
        assert!(!shares(Mechanism::Tracer, true));
        assert!(!shares(Mechanism::PidNamespace, false));
    }
}
