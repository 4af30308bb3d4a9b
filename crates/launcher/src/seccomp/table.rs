//! A filter as plain data: a rule for each system call.

use libc::{ENOSYS, EPERM, c_int};

pub const DENY: FilterAction = FilterAction::Fail(EPERM);
/// The call seems not to exist, so libraries use an older one.
pub const ABSENT: FilterAction = FilterAction::Fail(ENOSYS);
/// The call is not made, and returns 0.
pub const PRETEND: FilterAction = FilterAction::Fail(0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FilterAction {
    Allow,
    Fail(i32),
    /// The call waits for the filter's listener.
    Notify,
    /// The call waits for the process's tracer.
    Trace,
}

/// Holds when the low 32 bits of an argument, under `mask`, are `value`. The kernel ignores the
/// high bits of every argument that is tested, but for pointers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ArgumentTest {
    pub argument: u32,
    /// The high 32 bits are tested instead.
    pub high: bool,
    pub mask: u32,
    pub value: u32,
}

/// The first case whose tests all hold decides.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallRule {
    pub cases: Vec<(Vec<ArgumentTest>, FilterAction)>,
    pub otherwise: FilterAction,
}

impl From<FilterAction> for CallRule {
    fn from(otherwise: FilterAction) -> Self {
        Self {
            cases: Vec::new(),
            otherwise,
        }
    }
}

#[derive(Clone)]
pub struct RuleTable {
    /// Of several rules for one call, the last counts.
    pub(super) rules: Vec<(i64, CallRule)>,
    /// The action for a call that has no rule.
    pub(super) otherwise: FilterAction,
}

impl RuleTable {
    pub(super) fn new(otherwise: FilterAction) -> Self {
        Self {
            rules: Vec::with_capacity(400),
            otherwise,
        }
    }

    /// Replaces the rule of each of `calls`.
    pub fn set(&mut self, calls: &[i64], rule: impl Into<CallRule>) {
        let rule = rule.into();
        self.rules
            .extend(calls.iter().map(|call| (*call, rule.clone())));
    }

    /// Puts a case ahead of a call's other cases.
    pub fn prepend(&mut self, call: i64, tests: Vec<ArgumentTest>, action: FilterAction) {
        let mut rule = self.rule_for(call);
        rule.cases.insert(0, (tests, action));
        self.set(&[call], rule);
    }

    /// Wherever a call's rule has the action `old`, gives it `new`.
    pub fn replace(&mut self, call: i64, old: FilterAction, new: FilterAction) {
        let mut rule = self.rule_for(call);
        let actions = rule.cases.iter_mut().map(|(_, action)| action);
        for action in actions.chain([&mut rule.otherwise]) {
            if *action == old {
                *action = new;
            }
        }
        self.set(&[call], rule);
    }

    pub fn rule_for(&self, call: i64) -> CallRule {
        match self.rules.iter().rfind(|(number, _)| *number == call) {
            Some((_, rule)) => rule.clone(),
            None => self.otherwise.into(),
        }
    }
}

/// Holds when the bits of an argument that are in `mask` are those of `value`.
pub fn masked(argument: u32, mask: c_int, value: c_int) -> ArgumentTest {
    ArgumentTest {
        argument,
        high: false,
        mask: mask as u32,
        value: value as u32,
    }
}

/// Holds when an argument equals `value`.
pub fn is(argument: u32, value: u32) -> ArgumentTest {
    masked(argument, !0, value as c_int)
}

pub fn high_half_is(argument: u32, value: u32) -> ArgumentTest {
    let test = is(argument, value);
    ArgumentTest { high: true, ..test }
}

/// Holds when an argument has none of `bits`.
pub fn lacks(argument: u32, bits: c_int) -> ArgumentTest {
    masked(argument, bits, 0)
}

/// Allows a call when all the tests of any one case hold.
pub fn only_if(
    cases: impl IntoIterator<Item = Vec<ArgumentTest>>,
    otherwise: FilterAction,
) -> CallRule {
    CallRule {
        cases: cases
            .into_iter()
            .map(|tests| (tests, FilterAction::Allow))
            .collect(),
        otherwise,
    }
}

/// Denies a call when any one test holds.
pub fn unless(denied: impl IntoIterator<Item = ArgumentTest>) -> CallRule {
    CallRule {
        cases: denied.into_iter().map(|test| (vec![test], DENY)).collect(),
        otherwise: FilterAction::Allow,
    }
}
