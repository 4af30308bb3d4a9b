//! Rules as classic BPF. A binary search over ranges of call numbers installs ten times faster than
//! a list, because the kernel tries the filter on every number to fill its cache.

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter,
};

use super::{Rule, Verdict};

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

/// Of several rules for one call, the last counts.
pub(super) fn program(mut rules: Vec<(i64, Rule)>, otherwise: Verdict) -> Vec<sock_filter> {
    let foreign = Verdict::Fail(libc::ENOSYS);
    rules.sort_by_key(|(call, _)| *call);
    let mut ranges: Vec<(u32, Rule)> = vec![(0, otherwise.into())];
    for (call, rule) in rules {
        let call = call as u32;
        ranges.truncate(ranges.partition_point(|(first, _)| *first < call));
        ranges.extend([(call, rule), (call + 1, otherwise.into())]);
    }
    ranges.push((FIRST_X32_CALL, foreign.into()));
    ranges.dedup_by(|later, earlier| later.1 == earlier.1);
    let mut code = vec![load(ABI), jump(BPF_JEQ, NATIVE_ABI, 1, 0), answer(foreign), load(NUMBER)];
    code.extend(search(&ranges));
    code
}

fn search(ranges: &[(u32, Rule)]) -> Vec<sock_filter> {
    if let [(_, rule)] = ranges {
        return decide(rule);
    }
    let (low, high) = ranges.split_at(ranges.len() / 2);
    let low = search(low);
    let mut code = match u8::try_from(low.len()) {
        Ok(length) => vec![jump(BPF_JGE, high[0].0, length, 0)],
        Err(_) => vec![jump(BPF_JGE, high[0].0, 0, 1), jump(BPF_JA, low.len() as u32, 0, 0)],
    };
    code.extend(low);
    code.extend(search(high));
    code
}

fn decide(rule: &Rule) -> Vec<sock_filter> {
    let mut code = Vec::new();
    for (tests, verdict) in &rule.cases {
        let mut case = vec![answer(*verdict)];
        for test in tests.iter().rev() {
            let mask = (test.mask != u32::MAX).then(|| statement(BPF_ALU | BPF_AND, test.mask));
            let compare = jump(BPF_JEQ, test.value, 0, case.len() as u8);
            case.splice(..0, [load(ARGUMENTS + 8 * test.argument)].into_iter().chain(mask).chain([compare]));
        }
        code.extend(case);
    }
    code.push(answer(rule.otherwise));
    code
}

fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn load(offset: u32) -> sock_filter {
    statement(BPF_LD | BPF_W | BPF_ABS, offset)
}

fn jump(condition: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { jt, jf, ..statement(BPF_JMP | condition, k) }
}

fn answer(verdict: Verdict) -> sock_filter {
    let action = match verdict {
        Verdict::Allow => libc::SECCOMP_RET_ALLOW,
        Verdict::Fail(errno) => libc::SECCOMP_RET_ERRNO | errno as u32,
        Verdict::AskGuest => libc::SECCOMP_RET_USER_NOTIF,
    };
    statement(BPF_RET, action)
}

#[cfg(test)]
mod tests {
    use super::super::{Options, rules};
    use super::*;

    fn interpret(code: &[sock_filter], abi: u32, call: u32, arguments: [u32; 6]) -> u32 {
        let (mut at, mut value) = (0, 0);
        loop {
            let sock_filter { code: operation, jt, jf, k } = code[at];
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
                other => panic!("unknown instruction {other:#x}"),
            }
        }
    }

    #[test]
    fn the_tree_decides_as_the_table_does() {
        for allow_list in [true, false] {
            let options =
                Options { allow_list, deny_setid_bits: true, deny_affinity: true, count_memfds: true };
            let (table, otherwise) = rules::table(options, Verdict::AskGuest);
            let code = program(table.clone(), otherwise);
            for call in 0..1024 {
                let rule = table.iter().rfind(|(number, _)| *number == call);
                let rule = rule.map_or(otherwise.into(), |(_, rule)| rule.clone());
                let tested = rule.cases.iter().flat_map(|(tests, _)| tests.iter().map(|test| test.value));
                for value in tested.chain([0, 1, 0o4755, u32::MAX]) {
                    let holds =
                        |tests: &[super::super::Test]| tests.iter().all(|t| value & t.mask == t.value);
                    let verdict =
                        rule.cases.iter().find(|case| holds(&case.0)).map_or(rule.otherwise, |case| case.1);
                    assert_eq!(
                        interpret(&code, NATIVE_ABI, call as u32, [value; 6]),
                        answer(verdict).k,
                        "{call}"
                    );
                }
            }
            let foreign = answer(Verdict::Fail(libc::ENOSYS)).k;
            assert_eq!(interpret(&code, 0x4000_0003, 1, [0; 6]), foreign);
            assert_eq!(interpret(&code, NATIVE_ABI, FIRST_X32_CALL + 1, [0; 6]), foreign);
        }
    }
}
