//! The names by which `kubernetes` builds its report.

use shutfast_api::{Held, Strength};

pub(crate) fn those_that_apply<const N: usize>(
    caveats: [(bool, &str); N],
) -> impl Iterator<Item = String> {
    caveats
        .into_iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, text)| text.into())
}

pub(crate) fn kernel(mechanisms: &[&'static str], more: Option<&'static str>) -> Held {
    Held::by(Strength::Kernel, mechanisms.iter().copied().chain(more))
}
