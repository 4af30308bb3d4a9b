//! What the gate adds to a request, and how soon it refuses one that is too much for it.

use std::hint::black_box;
use std::time::{Duration, Instant};

use shutfast_api::Language;
use shutfast_gate::{Gate, Message};
use shutfast_policy::{GateSettings, Preset, Verdict};

const TEN_LINES: &str = r#"out="build/$(date +%F)"; mkdir -p "$out"
for file in data/*.csv; do
    if [[ -s "$file" ]] && grep -q ',' "$file"; then
        sort -t, -k2 -n "$file" | uniq -c | head -n 20 > "$out/${file##*/}"
    fi
done
find . -name '*.log' -mtime +7 -exec gzip -9 {} \;
env LC_ALL=C timeout 30 python3 report.py --input "$out" 2>&1 | tee -a report.log
bash -c 'git add -A && git commit -m "Add the report"'
rm -f "./$out/scratch.tmp" # not rm -rf
"#;

fn measure<T>(name: &str, runs: usize, work: impl Fn() -> T) {
    let time = |_| {
        let start = Instant::now();
        black_box(work());
        start.elapsed()
    };
    let mut times: Vec<Duration> = (0..runs).map(time).collect();
    times.sort();
    println!(
        "{name:<44} median {:>9.1?}   worst {:>9.1?}",
        times[runs / 2],
        times[runs - 1]
    );
}

fn main() {
    let settings = GateSettings {
        presets: Some(vec![Preset::Destructive]),
        ask: Some(vec!["git push".into(), "pip install".into(), "curl".into()]),
        ..GateSettings::default()
    };
    let build = || Gate::new(black_box(&settings)).expect("the rules are valid");
    let gate = build();
    let script = TEN_LINES.repeat(10);
    let message = format!("Here is the script:\n\n```bash\n{script}```\n");
    assert_eq!(gate.code(Language::Bash, &script).verdict, Verdict::Allow);

    measure("building the gate", 2000, build);
    measure("100 lines of bash (goal: under 1 ms)", 2000, || {
        gate.code(Language::Bash, &script)
    });
    measure("100 lines of sh, read in two dialects", 2000, || {
        gate.code(Language::Sh, &script)
    });
    measure("finding that block in a message", 2000, || {
        Message::parse(&message)
    });
    for (name, code) in [
        ("100,000 nested substitutions", "$(".repeat(100_000)),
        ("100,000 nested wrappers", "env ".repeat(100_000)),
        ("1 MiB of commands", "a;".repeat(1 << 19)),
        ("5 MB of script", "echo hello\n".repeat(460_000)),
    ] {
        assert_eq!(gate.code(Language::Bash, &code).verdict, Verdict::Deny);
        measure(&format!("refusing {name}"), 9, || {
            gate.code(Language::Bash, &code)
        });
    }
    for (name, text) in [
        (
            "5 MB of code",
            format!("```python\n{}```", "print('hello')\n".repeat(340_000)),
        ),
        (
            "deep lists, then blank lines",
            format!("{}a{}", "- ".repeat(100), "\n".repeat(999_000)),
        ),
        ("unmatched emphasis", "*a _b ".repeat(499_000)),
        ("unmatched links", "[a](<b ".repeat(330_000)),
        ("unclosed HTML", "a <!-- <? ".repeat(199_000)),
    ] {
        assert!(Message::parse(&text).is_ok());
        measure(&format!("a message of {name}"), 3, || Message::parse(&text));
    }
}
