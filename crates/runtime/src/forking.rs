//! Which work a fork of the Python template can do, and starting that template.

use std::ffi::OsString;
use std::path::PathBuf;

use shutfast_api::{Error, Language};
use shutfast_backends::{Backends, Preload, SandboxSpec, Template, capabilities_for};
use shutfast_policy::Policy;
use shutfast_protocol::{FileOp, Streams};
use shutfast_toolchain::{Toolchain, recipe};

use crate::request::{ProcessOptions, RunData, Work};
use crate::tools::base_environment;
use crate::{packages, protection};

/// Python, the C library and numerical libraries read these as they load, which a fork has already done.
const READ_AT_START: &str = "PYTHON* LD_* LC_* LANG LANGUAGE TZ HOME PATH XDG_* MALLOC_* GLIBC_* OMP_* OPENBLAS_* GOTO_* \
                             MKL_* NPY_* NUMPY_* NUMEXPR_* PANDAS_* MPL* MATPLOTLIBRC";

/// Code with one of these words may look at its call stack, its process or its imports, where a fork is not like a
/// new Python.
const SEES_A_DIFFERENCE: &str = "/proc psutil inspect _getframe f_back print_stack format_stack extract_stack walk_stack \
                                 stack_info stacklevel settrace setprofile faulthandler pdb breakpoint SO_SNDBUF SO_RCVBUF \
                                 sys.modules sys.path.insert meta_path addaudithook collections.abc.";

fn is_read_at_start(name: &str) -> bool {
    let mut patterns = READ_AT_START.split_whitespace();
    patterns.any(|each| {
        each.strip_suffix('*')
            .map_or(name == each, |prefix| name.starts_with(prefix))
    })
}

/// Whether a server keeps a template for this policy.
pub fn wants_template(policy: &Policy) -> bool {
    // A template is shown no writable folder, so an editable install there would be missing from its path.
    let starts_alike = policy.workspace.is_none() && policy.write.is_empty();
    let wants_own_seed = policy
        .env
        .get("PYTHONHASHSEED")
        .is_some_and(|seed| seed == "random");
    let suits_default = starts_alike && !wants_own_seed && capabilities_for(policy).preload;
    policy.warm != Some(false) && (suits_default || !policy.preload.is_empty())
}

/// Whoever names modules to preload has chosen a fork, with its differences.
fn could_see_a_difference(source: &[u8], policy: &Policy) -> bool {
    let mut words = SEES_A_DIFFERENCE.split_whitespace();
    policy.preload.is_empty()
        && words.any(|word| memchr::memmem::find(source, word.as_bytes()).is_some())
}

/// The code, or what follows `python3 -c`.
fn inline_source(work: &Work) -> &[u8] {
    match work {
        Work::Code { source, .. } => source,
        Work::Command(argv) => argv.get(2).map_or(&[], |code| code.as_encoded_bytes()),
    }
}

/// Whether the Python files that come with a run would behave in a fork as in a new Python process.
pub fn files_suit_a_fork(data: &RunData, policy: &Policy) -> bool {
    !data.files.iter().any(|(operation, content)| {
        matches!(operation, FileOp::Write { path, .. } if path.as_encoded_bytes().ends_with(b".py"))
            && could_see_a_difference(content, policy)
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
        && wants_template(policy)
        && !could_see_a_difference(inline_source(work), policy)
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
    // A fork has the least to do if its job has the template's environment, so that is made as for code.
    let (scripts, workspace) = (&layout.scripts, &layout.workspace);
    env.extend(
        recipe(
            Language::Python,
            python,
            b"",
            scripts,
            workspace,
            &policy.limits,
        )
        .env,
    );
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
