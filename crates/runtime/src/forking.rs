//! Which work a fork of the Python template can do, and starting that template.

use std::ffi::OsString;
use std::path::PathBuf;

use shutfast_api::{Error, Language};
use shutfast_backends::{Backends, Preload, SandboxSpec, Template};
use shutfast_policy::Policy;
use shutfast_protocol::Streams;
use shutfast_toolchain::Toolchain;

use crate::request::{ProcessOptions, Work};
use crate::tools::base_environment;
use crate::{packages, protection};

/// Python, the C library and numerical libraries read these as they load, which a fork has already done.
const READ_AT_START: &str = "PYTHON* LD_* LC_* LANG LANGUAGE TZ HOME PATH XDG_* MALLOC_* GLIBC_* OMP_* OPENBLAS_* GOTO_* \
                             MKL_* NPY_* NUMPY_* NUMEXPR_* PANDAS_* MPL* MATPLOTLIBRC";

fn is_read_at_start(name: &str) -> bool {
    let mut patterns = READ_AT_START.split_whitespace();
    patterns.any(|each| {
        each.strip_suffix('*')
            .map_or(name == each, |prefix| name.starts_with(prefix))
    })
}

/// Whether a fork of the template would behave as a new Python process does.
pub fn may_fork(work: &Work, options: &ProcessOptions, policy: &Policy) -> bool {
    let is_python = |name: &OsString| name == "python" || name == "python3";
    let is_plain_python = match work {
        Work::Code { language, .. } => *language == Language::Python,
        Work::Command(argv) => match &argv[..] {
            [python, flag, _code, ..] if flag == "-c" => is_python(python),
            [python, script, ..] => {
                is_python(python) && !script.as_encoded_bytes().starts_with(b"-")
            }
            _ => false,
        },
    };
    is_plain_python
        && !policy.preload.is_empty()
        && !matches!(options.streams, Streams::Terminal { .. })
        && !options.env.iter().any(|(name, _)| is_read_at_start(name))
}

/// Starts the template. `writable` are the host paths that any sandbox of this operator's can write.
pub fn start_template(
    backends: &Backends,
    spec: SandboxSpec,
    python: &Toolchain,
    writable: &[PathBuf],
) -> Result<Template, Error> {
    let policy = spec.policy;
    let layout = backends.template_layout();
    let mut env = base_environment(&layout, &[python], &[]);
    packages::add_package_env(&mut env, policy, &layout, Some(python));
    packages::adapt_to_template(&mut env);
    env.extend(policy.env.clone());
    let preload = Preload {
        python: &python.program,
        env: env.into_iter().collect(),
        writable,
    };
    protection::start_template(backends, spec, preload)
}
