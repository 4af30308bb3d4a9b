use crate::names::named_enum;

named_enum! {
    /// A language that source code can be given in. The aliases double as file extensions.
    Language, "language" {
        Python = "python" | "py" | "python3",
        Bash = "bash" | "shell",
        Sh = "sh",
        JavaScript = "javascript" | "js" | "node" | "nodejs" | "mjs" | "cjs",
        C = "c",
        Cpp = "cpp" | "c++" | "cc" | "cxx",
        Java = "java",
        Go = "go" | "golang",
        Rust = "rust" | "rs",
    }
}
