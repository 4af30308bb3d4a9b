//! Seeded properties of both parsers. A failure names the seed that repeats it.

use shutfast_api::Language;
use shutfast_gate::Message;
use shutfast_policy::Verdict::{Allow, Deny};

use crate::support::{denying, gate, preset};

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % bound as u64) as usize
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn soup(&mut self, pieces: &[&str], most: usize) -> String {
        (0..self.below(most)).map(|_| self.pick(pieces)).collect()
    }
}

fn seeds(count: u64) -> impl Iterator<Item = (u64, Random)> {
    (0..count).map(|seed| (seed, Random(seed)))
}

const SHELL_PIECES: &[&str] = &[
    " ", " ", " ", "\n", "\t", ";", "&", "|", "(", ")", "{", "}", "[", "]", "<", ">", "'", "\"",
    "`", "\\", "$", "#", "=", "-", "*", "!", "é", "\0", "0", "a", "E", "$(", "${", "$((", "))",
    "$'", "<<", "<<E\n", "[[ ", " ]]", "if ", "then ", "fi", "for ", " in ", "do ", "done",
    "case ", "esac", "sh -c ", "bash ", "env ", "-S", "xargs ", "-I", "find ", "-exec ", "-name ",
    "eval ", "declare ", "printf ", "kill ", "rm ", "-r", "--", "echo ", "cat ",
];

fn single_quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', "'\\''"))
}

/// The same word to the shell, quoted differently at each letter.
fn disguised(random: &mut Random, word: &str) -> String {
    let mut letter = |c| {
        random
            .pick(&["@", "@", "'@'", "\"@\"", "\\@", "@''", "@\\\n"])
            .replace('@', c)
    };
    word.split_inclusive(|_| true).map(&mut letter).collect()
}

/// A script that runs these words as a command, under wrappers, constructs and other shells.
fn buried(random: &mut Random, words: &[&str]) -> String {
    let wrappers = [
        "env A=1 ",
        "nice -n 1 ",
        "timeout 5 ",
        "nohup ",
        "stdbuf -oL ",
    ];
    let words: Vec<String> = words.iter().map(|word| disguised(random, word)).collect();
    let mut script = random.soup(&wrappers, 3) + &words.join(" ");
    for level in 0..random.below(6) {
        let frames = [
            "true; @",
            "true &&\n@",
            "ls | { @\n}",
            "( @\n)",
            "echo \"$( @\n)\"",
            "a=$( @\n)",
            "f() { @\n}; f",
            "if true; then @\nfi",
            "for a in 1; do @\ndone",
            "case a in a) @\n;; esac",
            "# it's\n@",
            "echo ${a:-$( @\n)}",
        ];
        script = match random.below(6) {
            0 => format!(
                "{} -c {}",
                random.pick(&["sh", "bash"]),
                single_quoted(&script)
            ),
            1 => format!("bash <<'E{level}'\n{script}\nE{level}"),
            _ => random.pick(&frames).replace('@', &script),
        };
    }
    script
}

#[test]
fn test_a_buried_command_matches_and_a_buried_mention_does_not() {
    let gate = denying("rm -r");
    for (seed, mut random) in seeds(3000) {
        let (program, flag) = (
            random.pick(&["rm", "/bin/rm"]),
            random.pick(&["-r", "-fR", "--recursive"]),
        );
        let language = random.pick(&[Language::Bash, Language::Sh]);
        let cases: [(&[&str], _); 3] = [
            (&[program, flag, "x"], Deny),
            (&["echo", program, flag], Allow),
            (&[program, "-f", "x"], Allow),
        ];
        for (words, verdict) in cases {
            let script = buried(&mut random, words);
            assert_eq!(
                gate.code(language, &script).verdict,
                verdict,
                "seed {seed}: {script:?}"
            );
        }
    }
}

#[test]
fn test_no_text_hides_a_command_before_it_or_becomes_one_when_quoted() {
    let (preset, only_echo) = (preset(), gate(Deny, &[], &[], &["echo"]));
    for (seed, mut random) in seeds(20_000) {
        let (soup, language) = (
            random.soup(SHELL_PIECES, 24),
            random.pick(&[Language::Bash, Language::Sh]),
        );
        let verdict = preset.code(language, &format!("rm -r x\n{soup}")).verdict;
        assert_eq!(verdict, Deny, "seed {seed}: {soup:?}");
        let quoted = format!("echo {}", single_quoted(&soup.replace('\0', "")));
        assert_eq!(
            only_echo.code(language, &quoted).verdict,
            Allow,
            "seed {seed}: {quoted:?}"
        );
    }
}

#[test]
fn test_written_blocks_come_back_whole_or_not_at_all() {
    let lines = [
        "a\n",
        "    b\n",
        "\n",
        "c = \"```\"\n",
        "```\n",
        "~~~\n",
        "- d\n",
        "> é\n",
        "<!--\n",
        "# e\n",
    ];
    for (seed, mut random) in seeds(500) {
        let (mut text, mut written) = (String::new(), Vec::new());
        for _ in 0..=random.below(3) {
            let (fence, code) = (
                random.pick(&["````", "~~~~", "`````"]),
                random.soup(&lines, 6),
            );
            let (lead, indent) = random.pick(&[
                ("Text\n", ""),
                ("- Item\n", "  "),
                ("1. Step\n\n", "   "),
                ("", "> "),
            ]);
            let block = format!(
                "{fence}{}\n{code}{fence}\n",
                random.pick(&["python", " py", "Bash"])
            );
            text += lead;
            text.extend(block.split_inclusive('\n').flat_map(|line| [indent, line]));
            text += "\nThen:\n\n";
            written.push(code);
        }
        let text = text.replace('\n', random.pick(&["\n", "\r\n"]));
        let codes = |message: Message| {
            message
                .blocks
                .into_iter()
                .map(|block| block.code)
                .collect::<Vec<_>>()
        };
        assert_eq!(
            Message::parse(&text).map(codes).as_ref(),
            Ok(&written),
            "seed {seed}: {text:?}"
        );
        for cut in text.char_indices().map(|(at, _)| &text[..at]) {
            match Message::parse(cut) {
                Ok(message) => {
                    assert!(written.starts_with(&codes(message)), "seed {seed}: {cut:?}")
                }
                Err(refusal) => {
                    assert!(refusal.message.contains("cut off"), "seed {seed}: {cut:?}")
                }
            }
        }
    }
}

#[test]
fn test_any_text_gives_numbered_blocks_or_a_refusal() {
    let pieces = [
        "```",
        "```sh\n",
        "\n```\n",
        "~~~",
        "`",
        "\n",
        "\n",
        "\r",
        "\r\n",
        " ",
        "    ",
        "\t",
        "> ",
        "- ",
        "1. ",
        "é",
        "\0",
        "<div>",
        "<!--",
        "-->",
        "[a]:",
        "[",
        "]",
        "*",
        "\\",
        "&#96;",
        "# filename: ",
        "../",
        "a",
    ];
    for (seed, mut random) in seeds(30_000) {
        let text = random.soup(&pieces, 24);
        match Message::parse(&text) {
            Ok(Message { blocks, skipped }) => {
                let mut indexes: Vec<_> = blocks.iter().map(|block| block.index).collect();
                indexes.extend(skipped.iter().map(|block| block.index));
                indexes.sort();
                assert!(
                    indexes.iter().copied().eq(1..=indexes.len()),
                    "seed {seed}: {text:?}"
                );
            }
            Err(refusal) => assert!(
                refusal.message.starts_with("nothing ran"),
                "seed {seed}: {text:?}"
            ),
        }
    }
}
