//! Which CPUs a sandbox may use, given what every sandbox wants.

use std::collections::BTreeMap;
use std::sync::Arc;

/// Where crowds must share a CPU, one that is this many times smaller than the largest is left free.
const SMALL_CROWD_RATIO: usize = 4;

/// What one sandbox wants.
#[derive(Clone)]
pub(super) struct CpuClaim {
    pub tenant: Arc<str>,
    pub sandbox: u64,
    /// Its threads that are running or ready to, of which there is at least one.
    pub runnable: usize,
}

/// The part of `cpus` for `own`: first its tenant's among tenants, and then its own among that tenant's sandboxes.
pub(super) fn part_for<'a>(cpus: &'a [usize], own: &CpuClaim, rivals: &[CpuClaim]) -> &'a [usize] {
    let mut tenants = BTreeMap::new();
    let mut sandboxes = BTreeMap::new();
    for claim in rivals.iter().chain([own]) {
        *tenants.entry(&*claim.tenant).or_default() += claim.runnable;
        if claim.tenant == own.tenant {
            sandboxes.insert(claim.sandbox, claim.runnable);
        }
    }
    // Small sandboxes are not shut in with a crowd of their tenant's, unless together they are one too.
    let small = sandboxes
        .values()
        .filter(|runnable| **runnable <= cpus.len());
    if own.runnable <= cpus.len() && small.sum::<usize>() <= cpus.len() {
        return cpus;
    }
    let of_tenant = divide(cpus, &tenants, &&*own.tenant);
    divide(of_tenant, &sandboxes, &own.sandbox)
}

/// A crowd is a party with more runnable threads than there are CPUs. Only a crowd is kept to a part.
fn divide<'a, Party: Ord>(
    cpus: &'a [usize],
    parties: &BTreeMap<Party, usize>,
    own: &Party,
) -> &'a [usize] {
    let mut crowds: Vec<_> = parties
        .iter()
        .filter(|(_, runnable)| **runnable > cpus.len())
        .collect();
    let width = fair_share(cpus.len(), parties.values().copied().collect());
    let kept_free = usize::from(crowds.len() < parties.len());
    let places = (cpus.len().saturating_sub(kept_free) / width).max(1);
    if crowds.len() > places {
        let largest = parties.values().copied().max().unwrap_or(0);
        crowds.retain(|(_, runnable)| **runnable * SMALL_CROWD_RATIO >= largest);
    }
    let Some(position) = crowds.iter().position(|(party, _)| *party == own) else {
        return cpus;
    };
    let from_start = &cpus[position % places * width..];
    let takes_the_rest = crowds.len() == parties.len() && position + 1 == places.min(crowds.len());
    if takes_the_rest {
        from_start
    } else {
        &from_start[..width]
    }
}

/// An equal part of what is left once the parties that want less than that have been served, and at least one.
fn fair_share(cpus: usize, mut wants: Vec<usize>) -> usize {
    wants.sort_unstable();
    let mut left = cpus;
    let mut sharers = wants.len();
    for want in wants {
        if sharers == 1 || want * sharers > left {
            break;
        }
        left -= want;
        sharers -= 1;
    }
    (left / sharers).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The CPUs of each sandbox, which is given as its tenant and its runnable threads.
    fn parts(cpus: usize, sandboxes: &[(&str, usize)]) -> Vec<Vec<usize>> {
        let cpus: Vec<_> = (0..cpus).collect();
        let claim = |(number, (tenant, runnable)): (usize, &(&str, usize))| CpuClaim {
            tenant: (*tenant).into(),
            sandbox: number as u64,
            runnable: *runnable,
        };
        let claims: Vec<_> = sandboxes.iter().enumerate().map(claim).collect();
        let part = |index| {
            let mut rivals = claims.clone();
            let own = rivals.remove(index);
            part_for(&cpus, &own, &rivals).to_vec()
        };
        (0..claims.len()).map(part).collect()
    }

    #[test]
    fn nothing_is_narrowed_without_both_a_crowd_and_a_rival() {
        assert_eq!(parts(2, &[("ann", 64)]), [[0, 1]]);
        assert_eq!(parts(2, &[("ann", 2), ("bob", 2)]), [[0, 1], [0, 1]]);
        assert_eq!(parts(2, &[("ann", 1); 3]), [[0, 1]; 3]);
    }

    #[test]
    fn a_crowd_leaves_a_rival_what_it_wants_up_to_half() {
        assert_eq!(parts(2, &[("ann", 64), ("bob", 1)]), [&[0][..], &[0, 1]]);
        assert_eq!(parts(2, &[("ann", 64), ("ann", 1)]), [&[0][..], &[0, 1]]);
        assert_eq!(parts(4, &[("ann", 64), ("bob", 1)])[0], [0, 1, 2]);
        assert_eq!(parts(4, &[("ann", 64), ("bob", 4)])[0], [0, 1]);
        assert_eq!(parts(3, &[("ann", 64), ("bob", 4)]), [&[0][..], &[1, 2]]);
    }

    #[test]
    fn tenants_come_before_sandboxes() {
        let crowds = [("ann", 64), ("ann", 9), ("bob", 9)];
        assert_eq!(parts(4, &crowds), [&[0][..], &[1], &[2, 3]]);
        let many_small = [("ann", 1), ("ann", 1), ("ann", 1), ("bob", 1)];
        assert_eq!(parts(2, &many_small), [&[0][..], &[0], &[0], &[0, 1]]);
    }

    #[test]
    fn the_small_are_not_shut_in_with_a_large_crowd() {
        assert_eq!(parts(2, &[("ann", 64), ("ann", 1), ("bob", 1)])[1], [0, 1]);
        assert_eq!(parts(2, &[("ann", 64), ("bob", 3), ("cy", 1)])[1], [0, 1]);
    }

    #[test]
    fn every_sandbox_keeps_a_cpu() {
        for cpus in 1..9 {
            for wants in 0..9 * 9 * 9 {
                let sandboxes = [
                    ("ann", wants % 9 + 1),
                    ("ann", wants / 9 % 9 + 1),
                    ("bob", wants / 81 + 1),
                ];
                assert!(parts(cpus, &sandboxes).iter().all(|part| !part.is_empty()));
            }
        }
    }
}
