//! Which work a fork of the Python template can do, and starting that template.

use std::ffi::OsString;
use std::path::PathBuf;

use shutfast_backends::{Additions, Backends, Layout, Preload, Template};
use shutfast_policy::{Language, Policy, Refusal};

use crate::prepare::environment;
use crate::protection;
use crate::toolchain::Toolchain;
use crate::{Request, Streams, Work};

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

impl Request<Work> {
    pub(crate) fn may_fork(&self, policy: &Policy) -> bool {
        let is_python = |name: &OsString| name == "python" || name == "python3";
        let fits = match &self.work {
            Work::Code { language, .. } => *language == Language::Python,
            Work::Command(argv) => match &argv[..] {
                [python, flag, _code, ..] if flag == "-c" => is_python(python),
                [python, script, ..] => {
                    is_python(python) && !script.as_encoded_bytes().starts_with(b"-")
                }
                _ => false,
            },
        };
        fits && !policy.preload.is_empty()
            && !matches!(self.streams, Streams::Terminal { .. })
            && !self.env.iter().any(|(name, _)| is_read_at_start(name))
    }
}

/// `writable` are the host paths that any sandbox of this operator's can write.
pub(crate) fn start_template(
    backends: &Backends,
    policy: &Policy,
    additions: Additions,
    python: &Toolchain,
    writable: &[PathBuf],
) -> Result<Template, Refusal> {
    let layout = Layout::of_native();
    let mut env = environment(&layout, &[python], None);
    crate::packages::furnish(&mut env, policy, &layout.workspace, Some(python));
    env.extend(policy.env.clone());
    let preload = Preload {
        python: &python.program,
        env: env.into_iter().collect(),
        writable,
    };
    protection::start_template(backends, policy, additions, preload)
}
