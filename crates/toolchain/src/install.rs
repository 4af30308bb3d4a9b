//! The marker files that show a folder to be an install.

use std::fs;
use std::path::Path;

use crate::caller::HostEnvironment;
use crate::files::{COMMON_FOLDERS, has_real_entry};
use crate::layout::InstallLayout;
use crate::names::{GO, JAVA, NODE, RUBY, RUST, is_known};
use crate::toolchain::Toolchain;
use crate::{files, python};

/// The install that holds this path, whose own link is not followed. A venv is not an install.
pub(crate) fn containing(caller: &HostEnvironment, program: &Path) -> Option<Toolchain> {
    let prefix = files::prefix_of(program)?;
    let layout = layout(prefix, program)?;
    let real = program.canonicalize().ok()?;
    let inside = real.strip_prefix(prefix.canonicalize().ok()?).ok()?;
    // A link from `bin` to anything else under the prefix says nothing about this install.
    if !COMMON_FOLDERS.iter().any(|part| inside.starts_with(part)) {
        return None;
    }
    // In a shared prefix the program is granted singly, so it must not lead to an unrelated file.
    let is_unrelated =
        !is_known(files::name(&real)) && !layout.own.iter().any(|own| inside.starts_with(own));
    if is_unrelated && program.is_symlink() && caller.is_shared(&prefix.canonicalize().ok()?) {
        return None;
    }
    layout.grant(caller, prefix, program)
}

/// The layout of the install at `prefix`, if its marker files are there.
fn layout(prefix: &Path, program: &Path) -> Option<InstallLayout> {
    let name = files::name(program);
    let has = |marker| has_real_entry(prefix, marker);
    if JAVA.contains(&name) {
        // Java 8 keeps its runtime in `jre`.
        let is_install =
            has("release") && (has("lib/modules") || has("jre/lib/rt.jar") || has("lib/rt.jar"));
        // The rest of `conf` can hold the passwords of JMX and of a proxy.
        let extra = &[
            "conf/jaxp.properties",
            "conf/logging.properties",
            "conf/security",
            "conf/sound.properties",
            "release",
            "jmods",
            "jre",
        ];
        is_install.then(|| InstallLayout {
            extra,
            variable: Some("JAVA_HOME"),
            ..InstallLayout::default()
        })
    } else if GO.contains(&name) {
        let extra = &["src", "pkg", "api", "misc", "VERSION", "go.env"];
        (has("src/runtime") && has("pkg/tool")).then(|| InstallLayout {
            extra,
            variable: Some("GOROOT"),
            ..InstallLayout::default()
        })
    } else if RUST.contains(&name) {
        (has("bin/rustc") && has("lib/rustlib")).then(InstallLayout::default)
    } else if RUBY.contains(&name) {
        (has("bin/ruby") && has("lib/ruby")).then(InstallLayout::default)
    } else if name == "mvn" {
        // The rest of `conf` is settings.xml, which can hold passwords.
        let extra = &["boot", "conf/logging"];
        (has("bin/m2.conf") && has("boot")).then(|| InstallLayout {
            extra,
            ..InstallLayout::default()
        })
    } else if name == "gradle" {
        has("lib/plugins").then(InstallLayout::default)
    } else if has("bin/node") && (NODE.contains(&name) || is_node_script(program)) {
        let own = [
            "bin/node",
            "lib/node_modules/npm",
            "lib/node_modules/corepack",
            "include/node",
        ];
        (has("include/node/node.h") || has("lib/node_modules/npm")).then(|| InstallLayout {
            own: own.map(String::from).into(),
            ..InstallLayout::default()
        })
    } else {
        python::layout(prefix, program)
    }
}

/// Whether this is a link that `npm install --global` put beside `node`.
fn is_node_script(program: &Path) -> bool {
    fs::read_link(program).is_ok_and(|target| target.starts_with("../lib/node_modules"))
}

#[cfg(test)]
mod tests {
    use crate::fixture::FakeHost;

    #[test]
    fn npm_brings_its_node() {
        let host = FakeHost::new();
        host.program("nvm/bin/node", "");
        host.program("nvm/lib/node_modules/npm/bin/npm-cli.js", "");
        host.link("nvm/bin/npm", "../lib/node_modules/npm/bin/npm-cli.js");
        host.file("nvm/etc/npmrc", "token");
        let tool = host.find(&["nvm/bin"], "npm").unwrap().unwrap();
        assert_eq!(host.read(&tool), ["nvm/bin", "nvm/lib"]);
        assert_eq!(tool.bin, [host.at("nvm/bin")]);
    }

    #[test]
    fn a_jdk_and_a_goroot_are_found_through_links() {
        let host = FakeHost::new();
        for file in [
            "jdk/release",
            "jdk/lib/modules",
            "jdk/conf/security/java.security",
            "jdk/conf/net.properties",
            "jdk/conf/management/jmxremote.password",
            "go/src/runtime/x",
            "go/pkg/tool/x",
        ] {
            host.file(file, "");
        }
        host.link("links/java", host.program("jdk/bin/java", ""));
        host.link("links/go", host.program("go/bin/go", ""));
        let java = host.find(&["links"], "java").unwrap().unwrap();
        assert_eq!(
            host.read(&java),
            ["jdk/bin", "jdk/conf/security", "jdk/lib", "jdk/release"]
        );
        assert_eq!(java.program, host.at("jdk/bin/java"));
        let go = host.find(&["links"], "go").unwrap().unwrap();
        assert_eq!(host.read(&go), ["go/bin", "go/pkg", "go/src"]);
        assert_eq!(go.env[0].0, "GOROOT");
    }

    #[test]
    fn java_8_is_shown_without_its_passwords() {
        let host = FakeHost::new();
        for file in [
            "release",
            "jre/lib/rt.jar",
            "jre/lib/net.properties",
            "jre/lib/management/jmxremote.password",
        ] {
            host.file(&format!("jdk/{file}"), "text");
        }
        host.program("jdk/bin/java", "");
        let java = host.find(&["jdk/bin"], "java").unwrap().unwrap();
        assert_eq!(
            host.read(&java),
            ["jdk/bin", "jdk/jre/lib/rt.jar", "jdk/release"]
        );
    }

    #[test]
    fn a_name_without_landmarks_gets_nothing() {
        let host = FakeHost::new();
        host.file("x/lib/secret", "");
        for name in ["python3", "node", "java", "go", "rustc", "other"] {
            host.program(&format!("x/bin/{name}"), "");
            assert!(host.find(&["x/bin"], name).unwrap().is_none(), "{name}");
        }
    }
}
