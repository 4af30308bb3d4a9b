//! Code blocks in Markdown.

use shutfast_api::Code;
use shutfast_api::Language::{Bash, Python};
use shutfast_gate::Message;

#[test]
fn test_every_usual_fence_is_found() {
    for (text, language, code) in [
        ("```python\na\n```", Python, "a\n"),
        ("``` python\na\n```\n", Python, "a\n"),
        ("Run:\r\n```bash\r\na\r\nb\r\n```\r\n", Bash, "a\nb\n"),
        ("Run:\r```bash\ra\rb\r```\r\n", Bash, "a\nb\n"),
        ("```bash\n# a\rb\n```", Bash, "# a\rb\n"),
        ("```Python\na\n```", Python, "a\n"),
        ("```py title=\"b\"\na\n```", Python, "a\n"),
        ("\u{feff}~~~bash\na\n~~~", Bash, "a\n"),
        (
            "1. Run:\n   ```python\n   if a:\n       b\n   ```\n2. Done",
            Python,
            "if a:\n    b\n",
        ),
        ("> ```bash\n> a\n> ```", Bash, "a\n"),
        ("```python\na = \"```\"\nb\n```", Python, "a = \"```\"\nb\n"),
        (
            "````python\na = '''\n```\n'''\n````",
            Python,
            "a = '''\n```\n'''\n",
        ),
        ("```python\n```", Python, ""),
    ] {
        let message = Message::parse(text).unwrap();
        let found: Vec<_> = message
            .blocks
            .iter()
            .map(|block| (block.language, &*block.code))
            .collect();
        assert_eq!(
            (found, message.skipped),
            (vec![(language, code)], vec![]),
            "{text:?}"
        );
    }
}

#[test]
fn test_skipped_blocks_are_reported_with_a_reason() {
    for (text, tag, reason) in [
        ("```\na\n```", "", "no language tag"),
        ("```json\na\n```", "json", "not a language"),
        (
            "````markdown\n```bash\na\n```\n````",
            "markdown",
            "not a language",
        ),
        ("<!--\n```bash\na\n```\n-->", "bash", "inside HTML"),
        ("    ```bash\n    a\n    ```", "bash", "indented"),
    ] {
        let message = Message::parse(&format!("```sh\na\n```\n\n{text}\n\n```sh\nb\n```")).unwrap();
        assert_eq!(
            message
                .blocks
                .iter()
                .map(|block| block.index)
                .collect::<Vec<_>>(),
            [1, 3],
            "{text:?}"
        );
        let [skipped] = &message.skipped[..] else {
            panic!("{message:?}")
        };
        assert_eq!((skipped.index, &*skipped.tag), (2, tag));
        assert!(skipped.reason.contains(reason), "{skipped:?}");
    }
}

#[test]
fn test_prose_holds_no_blocks() {
    for text in ["", "Run `ls` or ```ls```.", "    ls", "<b>a</b>"] {
        assert_eq!(Message::parse(text), Ok(Message::default()), "{text:?}");
    }
}

#[test]
fn test_a_message_cut_off_inside_a_fence_is_refused() {
    for text in [
        "```python",
        "```python\n",
        "```python\na",
        "```python\na\n``",
        "````python\na\n```",
        "```python\na\n~~~",
        "```python\na = \"```",
        "```sh\na\n```\n```sh\nb",
        "- ```sh\n  a\nb",
        "> ```sh\n> a\n\nb",
        "```sh\na\n    ```",
    ] {
        let refusal = Message::parse(text).expect_err(text);
        assert!(refusal.message.contains("cut off"), "{text:?}: {refusal}");
    }
}

#[test]
fn test_an_unclosed_block_is_explained() {
    for (text, cause) in [
        (
            "a\n\n```sh\nb",
            "block 1 (line 3), or its closing fence is missing",
        ),
        (
            "1. Run:\n   ```sh\nb\n   ```",
            "line 3 leaves the list item",
        ),
        (
            "> ```sh\n> a\nb\n```",
            "line 3 leaves the list item or quote",
        ),
        ("```sh\na\nb```\nDone.", "line 3 shares its line with code"),
        (
            "```sh\r\na\r\n```\u{a0}\r\n",
            "line 3 is beside an invisible character",
        ),
        ("```sh\na\n``` Done.", "line 3 has text after it"),
        ("````sh\na\n```", "line 3 does not match"),
        ("```sh\na\n    ```", "line 3 is indented"),
        ("```sh\na\r```", "line 2 is beside a lone carriage return"),
        (
            "```py\na = \"\"\"\n```\n\"\"\"\n```",
            "block 2 (line 5), or that fence was meant to close",
        ),
    ] {
        let message = Message::parse(text).expect_err(text).message;
        assert!(
            message.contains("cut off") && message.contains(cause),
            "{text:?}: {message}"
        );
    }
}

fn filename(first_line: &str) -> Result<Option<String>, Code> {
    let message = Message::parse(&format!("```python\n{first_line}\na\n```"))
        .map_err(|refusal| refusal.code)?;
    Ok(message.blocks[0].filename.clone())
}

#[test]
fn test_a_first_line_names_the_file() {
    for (line, name) in [
        ("# filename: a.py", Some("a.py")),
        ("#Filename:./b/../c//a.py ", Some("c/a.py")),
        ("# filename: /workspace/a.py", Some("a.py")),
        ("# filename: `/workspace//b/a.py`", Some("b/a.py")),
        ("# filename: \"a b.py\"", Some("a b.py")),
        ("# filename: 'a.py'", Some("a.py")),
        ("# filename: a's.py", Some("a's.py")),
        ("// filename: a.js", Some("a.js")),
        ("/* filename: a.c */", Some("a.c")),
        ("a\n# filename: a.py", None),
        ("# note: a.py", None),
    ] {
        assert_eq!(filename(line), Ok(name.map(String::from)), "{line}");
    }
}

#[test]
fn test_a_filename_cannot_leave_the_workspace() {
    for name in [
        "/workspace/../a",
        "/workspace/",
        "/workspaces/a",
        "`../a`",
        "'/a'",
        "''",
        "../a",
        "a/../../b",
        "/etc/a",
        "~/a",
        "",
        "a/",
        "..",
        "a\x1bb",
        &"a".repeat(1025),
    ] {
        assert_eq!(
            filename(&format!("# filename: {name}")),
            Err(Code::InvalidRequest),
            "{name}"
        );
    }
}
