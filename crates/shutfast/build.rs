//! Links the C library statically, at a fixed address, where its archive is installed. Loading libraries and
//! relocating a binary of this size would take a quarter of a run's time.
//!
//! `-C target-feature=+crt-static` cannot be set for one binary, and `cargo install --git` ignores a
//! repository's flags. So the archives are put where the linker looks first. A dynamic binary confines exactly
//! as a static one does.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let setting = |name| env::var(name).unwrap_or_default();
    if setting("CARGO_CFG_TARGET_ENV") != "gnu"
        || setting("CARGO_CFG_TARGET_FEATURE").contains("crt-static")
        || setting("TARGET") != setting("HOST")
    {
        return Ok(());
    }
    let [Some(c), Some(math), Some(unwinder)] = ["libc.a", "libm.a", "libgcc_eh.a"].map(find)
    else {
        return Ok(());
    };
    let folder = PathBuf::from(setting("OUT_DIR"));
    fs::write(
        folder.join("libc.a"),
        format!("GROUP(\"{c}\" \"{unwinder}\" -lgcc)"),
    )?;
    fs::write(folder.join("libm.a"), format!("INPUT(\"{math}\")"))?;
    fs::write(folder.join("libgcc_s.a"), format!("INPUT(\"{unwinder}\")"))?;
    println!("cargo::rustc-link-search=native={}", folder.display());
    println!("cargo::rustc-link-arg=-static");
    println!("cargo::rustc-link-arg=-no-pie");
    Ok(())
}

fn find(file: &str) -> Option<String> {
    let linker = env::var("RUSTC_LINKER").unwrap_or("cc".into());
    let answer = Command::new(linker)
        .arg(format!("-print-file-name={file}"))
        .output()
        .ok()?;
    // A file that is not installed comes back as its bare name.
    String::from_utf8(answer.stdout)
        .ok()
        .map(|path| path.trim().to_owned())
        .filter(|path| path.starts_with('/'))
}
