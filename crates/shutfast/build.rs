//! Links a static, position-independent binary, where glibc's archives are installed. It then runs in any
//! image, and loads no library at each launch.
//!
//! `-C target-feature=+crt-static` cannot be set for one binary, and `cargo install --git` ignores a
//! repository's flags. So the archives are put where the linker looks first. A dynamic binary confines exactly
//! as a static one does.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, io};

/// From this version, the resolver is part of the C library.
const OLDEST_STATIC_GLIBC: [u32; 2] = [2, 34];
/// From this version, relocations can be packed, which saves reading a megabyte at each launch.
const OLDEST_PACKING_GLIBC: [u32; 2] = [2, 36];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    if setting("CARGO_CFG_TARGET_ENV") != "gnu" {
        return Ok(());
    }
    // The whole table of addresses is read-only once the program starts, whatever the compiler was told.
    link_argument("-Wl,-z,relro,-z,now");
    let is_static =
        setting("CARGO_CFG_TARGET_FEATURE").contains("crt-static") || link_statically()?;
    if is_static {
        // `name_service` in the `sys` crate has the replacements, and says why.
        link_argument("-Wl,--wrap=getaddrinfo,--wrap=freeaddrinfo,--wrap=getpwuid_r");
    }
    Ok(())
}

/// False if this machine lacks what that needs.
fn link_statically() -> io::Result<bool> {
    let version = glibc_version();
    if setting("TARGET") != setting("HOST") || version < Some(OLDEST_STATIC_GLIBC) {
        return Ok(false);
    }
    let needed = ["libc.a", "libm.a", "libgcc_eh.a", "rcrt1.o"];
    let [Some(c), Some(math), Some(unwinder), Some(_)] = needed.map(find) else {
        return Ok(false);
    };
    let folder = PathBuf::from(setting("OUT_DIR"));
    fs::write(
        folder.join("libc.a"),
        format!("GROUP(\"{c}\" \"{unwinder}\" -lgcc)"),
    )?;
    fs::write(folder.join("libm.a"), format!("INPUT(\"{math}\")"))?;
    fs::write(folder.join("libgcc_s.a"), format!("INPUT(\"{unwinder}\")"))?;
    println!("cargo::rustc-link-search=native={}", folder.display());
    link_argument("-static-pie");
    if version >= Some(OLDEST_PACKING_GLIBC) {
        link_argument("-Wl,-z,pack-relative-relocs");
    }
    Ok(true)
}

fn setting(name: &str) -> String {
    env::var(name).unwrap_or_default()
}

fn link_argument(argument: &str) {
    println!("cargo::rustc-link-arg={argument}");
}

/// `getconf` prints a line such as `glibc 2.36`.
fn glibc_version() -> Option<[u32; 2]> {
    let answer = output_of("getconf", "GNU_LIBC_VERSION")?;
    let mut numbers = answer.strip_prefix("glibc ")?.split('.');
    let major = numbers.next()?.parse().ok()?;
    let minor = numbers.next()?.parse().ok()?;
    Some([major, minor])
}

fn find(file: &str) -> Option<String> {
    let linker = env::var("RUSTC_LINKER").unwrap_or("cc".into());
    let path = output_of(&linker, &format!("-print-file-name={file}"))?;
    // A file that is not installed comes back as its bare name.
    path.starts_with('/').then_some(path)
}

/// `None` if the program is not installed.
fn output_of(program: &str, argument: &str) -> Option<String> {
    let answer = Command::new(program).arg(argument).output().ok()?;
    Some(String::from_utf8_lossy(&answer.stdout).trim().to_owned())
}
