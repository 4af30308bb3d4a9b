//! Damaged input for each pure parser, which must answer without a panic. `SHUTFAST_TEST_MUTANTS` and
//! `SHUTFAST_TEST_SEED` are as in tests/endurance, which fuzzes the parsers that only the binary reaches.

use std::path::Path;

use shutfast_api::{Error, Language};
use shutfast_gate::{Gate, Message};
use shutfast_policy::{Config, GateSettings, HostRule, Preset, Verdict};
use shutfast_protocol::{
    Decoder, GuestMessage, MAX_GUEST_MESSAGE_BYTES, ProcessId, Stream, TunnelFrame, encode,
};

/// Inputs here cost far less than those sent through the binary.
const SCALE: u64 = 25;

fn setting(name: &str, usual: u64) -> u64 {
    std::env::var(name).map_or(usual, |value| value.parse().expect(name))
}

/// Gives `accepts` mutants of the samples. It must accept some and refuse some.
fn fuzz(samples: &[&[u8]], words: &[&str], accepts: impl Fn(&[u8]) -> bool) {
    assert!(samples.iter().all(|sample| accepts(sample)));
    let mut random = fastrand::Rng::with_seed(setting("SHUTFAST_TEST_SEED", 1));
    let (count, mut accepted) = (SCALE * setting("SHUTFAST_TEST_MUTANTS", 200), 0);
    // An accepted mutant is damaged further, which leads far from the samples.
    let mut parents: Vec<Vec<u8>> = samples.iter().map(|sample| sample.to_vec()).collect();
    for _ in 0..count {
        let mut input = parents[random.usize(..parents.len())].clone();
        for _ in 0..random.usize(1..4) {
            let (at, sample) = (
                random.usize(..=input.len()),
                samples[random.usize(..samples.len())],
            );
            let piece = match random.u8(..8) {
                0 => vec![random.u8(..)],
                1 | 2 => sample
                    .iter()
                    .skip(random.usize(..sample.len()))
                    .take(random.usize(..40))
                    .copied()
                    .collect(),
                3 => words[random.usize(..words.len())]
                    .repeat(random.usize(..200))
                    .into(),
                _ => words[random.usize(..words.len())].into(),
            };
            input.splice(at..input.len().min(at + random.usize(..4)), piece);
        }
        let verdict = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| accepts(&input)));
        if verdict.unwrap_or_else(|_| panic!("the input was b\"{}\"", input.escape_ascii())) {
            accepted += 1;
            if input.len() < 2000 {
                parents.truncate(if parents.len() < 500 {
                    usize::MAX
                } else {
                    samples.len()
                });
                parents.push(input);
            }
        }
    }
    assert!(
        (1..count).contains(&accepted),
        "{accepted} of {count} were accepted"
    );
}

fn is_accepted<T>(answer: Result<T, Error>) -> bool {
    answer
        .inspect_err(|refusal| assert!(!refusal.message.is_empty() && !refusal.remedy.is_empty()))
        .is_ok()
}

#[test]
fn test_damaged_frames_read_the_same_however_they_arrive() {
    let mut sample = Vec::new();
    encode(
        &(1, GuestMessage::Output(Stream::Stderr, b"text".into())),
        &mut sample,
    );
    encode(&(300, GuestMessage::Ack(1 << 40)), &mut sample);
    encode(
        &(
            2,
            GuestMessage::Refused(Error::invalid("no", "fix it").into()),
        ),
        &mut sample,
    );
    encode(
        &(3, GuestMessage::Tunnel(TunnelFrame::Data(vec![0; 20]))),
        &mut sample,
    );
    let read = |input: &[u8], piece: usize| {
        let (mut decoder, mut frames) = (Decoder::new(MAX_GUEST_MESSAGE_BYTES), Vec::new());
        for bytes in input.chunks(piece) {
            decoder.push(bytes);
            while let Some(frame) = decoder.next_frame::<(ProcessId, GuestMessage)>().ok()? {
                frames.push(format!("{frame:?}"));
            }
        }
        Some(frames)
    };
    fuzz(
        &[&sample],
        &["\0", "\x01", "\x05", "\x7f", "\u{10ffff}", "\x02\0\0\0"],
        |input| {
            let whole = read(input, usize::MAX);
            assert_eq!(whole, read(input, 3));
            whole.is_some()
        },
    );
}

#[test]
fn test_a_damaged_policy_is_read_or_refused_with_a_remedy() {
    let samples = [
        "limits = { timeout = \"1h 30m\", memory = \"1.5 GiB\", pids = 9, cpus = 0.5 }\nenv.A = \"b\"\n",
        "[filesystem]\nread = [\"~/a\", \"../b\"]\n[network]\nallow = [\"*.a.test:8080\", \"[::1]:80\"]\n",
        "[server]\nlisten = \"127.0.0.1:1\"\nsandbox_ttl = \"9d\"\n[tenants.a]\nprofiles = [\"b\"]\n[profiles.b]\n",
        "[Gate]\r\nsources = [\"a\"]\r\ndeny = [\"rm -r\", \"git push --force\"]\r\n",
    ];
    let words = [
        "\"", "[", "]", "{", "a.", "\n", "9", "0", "-", "e99", "nan", "é", "\\u0000", "y", "T",
        " ", "*",
    ];
    fuzz(&samples.map(str::as_bytes), &words, |input| {
        is_accepted(
            Config::parse(
                &String::from_utf8_lossy(input),
                Path::new("/etc/a.toml"),
                Some(Path::new("/home/a")),
            )
            .inspect(|config| {
                assert!(!config.settings().is_empty());
            }),
        )
    });
}

#[test]
fn test_a_host_rule_reads_back_as_it_prints() {
    let samples = ["*.a.test:8080", "[2001:db8::1]:80", "192.0.2.1", "A.test."];
    fuzz(
        &samples.map(str::as_bytes),
        &[".", ":", "0", "0x", "[", "]", "*", "@", "%", "é", "-", "f"],
        |input| {
            let Ok(rule) = String::from_utf8_lossy(input).parse::<HostRule>() else {
                return false;
            };
            assert_eq!(rule.to_string().parse::<HostRule>().ok(), Some(rule));
            true
        },
    );
}

#[test]
fn test_a_damaged_message_is_read_or_refused_with_a_remedy() {
    let samples = [
        "Run:\n```python\n# filename: a/b.py\nx = 1\n```\n",
        "- a\n  > ~~~sh\r\n  > ls\r\n  > ~~~\n",
    ];
    let words = [
        "```", "~", "\n", "\r", "> ", "- ", "\t", "<!--", "[", "é", "../", "\0",
    ];
    fuzz(&samples.map(str::as_bytes), &words, |input| {
        is_accepted(Message::parse(&String::from_utf8_lossy(input)))
    });
}

#[test]
fn test_no_damaged_script_hides_the_command_before_it() {
    let presets = Some(vec![Preset::Destructive]);
    let gate = Gate::new(&GateSettings {
        presets,
        ..GateSettings::default()
    })
    .unwrap();
    let samples = [
        "for a in $(ls); do env -S 'echo b' \"${a:-c}\" | xargs -I{} cat {}; done",
        "f() { case $1 in a) sh -c 'echo $0';; esac; }; cat <<E\n`date`\nE\n",
        "if [[ a < b ]]; then find . -name a -exec ls {} \\; > $'\\x61'; fi; timeout -s 9 1 true",
    ];
    let words = [
        "$(", "${", ")", "}", "'", "\"", "`", "\\", "\n", ";", "<<", "{a,", "é", "-", " ", "env ",
        "$'\\",
    ];
    fuzz(&samples.map(str::as_bytes), &words, |input| {
        let script = String::from_utf8_lossy(input);
        assert_eq!(
            gate.code(Language::Sh, &format!("rm -r a\n{script}"))
                .verdict,
            Verdict::Deny
        );
        gate.code(Language::Bash, &script).verdict == Verdict::Allow
    });
}
