//! Rules as classic BPF. A binary search over ranges of call numbers installs ten times faster than
//! a list, because the kernel tries the filter on every number to fill its cache.

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W,
    sock_filter,
};

use super::table::{ArgumentTest, CallRule, FilterAction, RuleTable};

#[cfg(target_arch = "x86_64")]
const NATIVE_ABI: u32 = 0xC000_003E;
#[cfg(target_arch = "aarch64")]
const NATIVE_ABI: u32 = 0xC000_00B7;
/// x32 calls come under the native ABI's name, with this bit set in their number.
const FIRST_X32_CALL: u32 = 0x4000_0000;
// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ABI: u32 = 4;
const ARGUMENTS: u32 = 16;

/// Compiles a table. Calls of any other ABI than the native one fail with ENOSYS.
pub fn compile(table: RuleTable) -> Vec<sock_filter> {
    let RuleTable {
        mut rules,
        otherwise,
    } = table;
    let foreign = FilterAction::Fail(libc::ENOSYS);
    rules.sort_by_key(|(call, _)| *call);
    // A range is its first call number, and the rule for all numbers up to the next range.
    let mut ranges: Vec<(u32, CallRule)> = vec![(0, otherwise.into())];
    for (call, rule) in rules {
        let call = call as u32;
        ranges.truncate(ranges.partition_point(|(first, _)| *first < call));
        ranges.extend([(call, rule), (call + 1, otherwise.into())]);
    }
    ranges.push((FIRST_X32_CALL, foreign.into()));
    ranges.dedup_by(|later, earlier| later.1 == earlier.1);
    let mut code = ReversedProgram::default();
    let search = code.search(&ranges);
    code.fall_into(search, load(NUMBER));
    let native = code.here();
    let foreign = code.answer(foreign);
    let check = code.branch(BPF_JEQ, NATIVE_ABI, native, foreign);
    code.fall_into(check, load(ABI));
    code.instructions.reverse();
    code.instructions
}

/// A program written from its end, since jumps only go forward. A label is a distance from the end.
#[derive(Default)]
struct ReversedProgram {
    instructions: Vec<sock_filter>,
    answers: Vec<(FilterAction, usize)>,
}

impl ReversedProgram {
    /// How far a conditional jump reaches, less room for the two long jumps that it may need.
    const REACH: usize = u8::MAX as usize - 2;

    fn here(&self) -> usize {
        self.instructions.len()
    }

    fn push(&mut self, instruction: sock_filter) -> usize {
        self.instructions.push(instruction);
        self.here()
    }

    /// Returns `label` if it is within `reach`, and else the label of a new long jump to it.
    fn within(&mut self, reach: usize, label: usize) -> usize {
        match self.here() - label {
            distance if distance > reach => self.push(statement(BPF_JMP | BPF_JA, distance as u32)),
            _ => label,
        }
    }

    /// Adds an instruction after which the program goes on at `label`.
    fn fall_into(&mut self, label: usize, instruction: sock_filter) -> usize {
        self.within(0, label);
        self.push(instruction)
    }

    fn branch(&mut self, condition: u32, k: u32, then: usize, otherwise: usize) -> usize {
        let then = self.within(Self::REACH, then);
        let otherwise = self.within(Self::REACH, otherwise);
        let mut jump = statement(BPF_JMP | condition, k);
        jump.jt = (self.here() - then) as u8;
        jump.jf = (self.here() - otherwise) as u8;
        self.push(jump)
    }

    /// Answers are shared, because the kernel's time to compile a filter grows with its length.
    fn answer(&mut self, action: FilterAction) -> usize {
        let near = |(given, label): &&(FilterAction, usize)| {
            *given == action && self.here() - label < Self::REACH
        };
        if let Some((_, label)) = self.answers.iter().rfind(near) {
            return *label;
        }
        let label = self.push(answer(action));
        self.answers.push((action, label));
        label
    }

    fn search(&mut self, ranges: &[(u32, CallRule)]) -> usize {
        if let [(_, rule)] = ranges {
            return self.decide(rule);
        }
        let (low, high) = ranges.split_at(ranges.len() / 2);
        let above = self.search(high);
        let below = self.search(low);
        self.branch(BPF_JGE, high[0].0, above, below)
    }

    fn decide(&mut self, rule: &CallRule) -> usize {
        let mut next_case = self.answer(rule.otherwise);
        for (tests, action) in rule.cases.iter().rev() {
            let mut next = self.answer(*action);
            for test in tests.iter().rev() {
                match *test {
                    ArgumentTest {
                        mask: u32::MAX,
                        value,
                        ..
                    } => self.branch(BPF_JEQ, value, next, next_case),
                    ArgumentTest { mask, value: 0, .. } => {
                        self.branch(BPF_JSET, mask, next_case, next)
                    }
                    ArgumentTest { mask, value, .. } => {
                        self.branch(BPF_JEQ, value, next, next_case);
                        self.push(statement(BPF_ALU | BPF_AND, mask))
                    }
                };
                next = self.push(load(
                    ARGUMENTS + 8 * test.argument + 4 * u32::from(test.high),
                ));
            }
            next_case = next;
        }
        next_case
    }
}

fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt: 0,
        jf: 0,
        k,
    }
}

fn load(offset: u32) -> sock_filter {
    statement(BPF_LD | BPF_W | BPF_ABS, offset)
}

fn answer(action: FilterAction) -> sock_filter {
    let action = match action {
        FilterAction::Allow => libc::SECCOMP_RET_ALLOW,
        FilterAction::Fail(errno) => libc::SECCOMP_RET_ERRNO | errno as u32,
        FilterAction::Notify => libc::SECCOMP_RET_USER_NOTIF,
        FilterAction::Trace => libc::SECCOMP_RET_TRACE,
    };
    statement(BPF_RET, action)
}

#[cfg(test)]
mod tests {
    use super::super::listener::pass_to_guest;
    use super::super::table::{is, only_if};
    use super::super::{FilterOptions, base_rules, bound_buffers};
    use super::*;

    fn interpret(code: &[sock_filter], abi: u32, call: u32, arguments: [u32; 6]) -> u32 {
        let (mut at, mut value) = (0, 0);
        loop {
            let sock_filter {
                code: operation,
                jt,
                jf,
                k,
            } = code[at];
            at += 1;
            match u32::from(operation) {
                BPF_RET => return k,
                0x20 if k == NUMBER => value = call,
                0x20 if k == ABI => value = abi,
                0x20 => value = arguments[(k - ARGUMENTS) as usize / 8],
                0x54 => value &= k,
                0x05 => at += k as usize,
                0x15 => at += usize::from(if value == k { jt } else { jf }),
                0x35 => at += usize::from(if value >= k { jt } else { jf }),
                0x45 => at += usize::from(if value & k != 0 { jt } else { jf }),
                other => panic!("unknown instruction {other:#x}"),
            }
        }
    }

    #[test]
    fn the_tree_decides_as_the_table_does() {
        for (deny_unlisted, deny_risky, long_rule) in [
            (true, true, false),
            (false, false, false),
            (true, true, true),
            (true, false, true),
        ] {
            let options = FilterOptions {
                deny_unlisted,
                deny_risky,
                deny_setid_bits: true,
                deny_other_owners: true,
                deny_affinity: true,
                deny_reserving: true,
                supervises_memory: true,
                resize_sysinfo: true,
                moves_folders: true,
                pretends_root: false,
            };
            let mut table = base_rules(options);
            if long_rule {
                // This is longer than a conditional jump can reach.
                let cases = (0..200).map(|value| vec![is(1, 3 * value)]);
                table.set(
                    &[libc::SYS_ioctl, libc::SYS_kill],
                    only_if(cases, FilterAction::Trace),
                );
            }
            bound_buffers(&mut table);
            pass_to_guest(&mut table, options, Some(0x7_0000_0007));
            let code = compile(table.clone());
            for call in 0..1024 {
                let rule = table.rule_for(call);
                let tested = rule
                    .cases
                    .iter()
                    .flat_map(|(tests, _)| tests.iter().map(|test| test.value));
                for value in tested.chain([0, 1, 0o4755, u32::MAX]) {
                    let holds =
                        |tests: &[ArgumentTest]| tests.iter().all(|t| value & t.mask == t.value);
                    let action = rule
                        .cases
                        .iter()
                        .find(|case| holds(&case.0))
                        .map_or(rule.otherwise, |case| case.1);
                    assert_eq!(
                        interpret(&code, NATIVE_ABI, call as u32, [value; 6]),
                        answer(action).k,
                        "{call}"
                    );
                }
            }
            let foreign = answer(FilterAction::Fail(libc::ENOSYS)).k;
            assert_eq!(interpret(&code, 0x4000_0003, 1, [0; 6]), foreign);
            assert_eq!(
                interpret(&code, NATIVE_ABI, FIRST_X32_CALL + 1, [0; 6]),
                foreign
            );
        }
    }
}
