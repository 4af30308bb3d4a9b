//! Reads the list of tracked files from git's index, by the layout in gitformat-index(5).

use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

pub(crate) const MAX_BYTES: u64 = 512 << 20;
/// Ten 32-bit numbers, of which the third is a time and the last the size.
const STAT_BYTES: usize = 40;
const HAS_MORE_FLAGS: u8 = 0x40;
const SKIP_WORKTREE: u8 = 0x40;

#[derive(Clone)]
pub(crate) struct IndexEntry {
    pub size: u32,
    /// The file's time when git last wrote or added it.
    pub modified_seconds: u32,
    /// A sparse checkout leaves it out.
    pub is_skipped: bool,
    object_id: Vec<u8>,
    /// Its mode and its flags, which have its stage in a merge.
    marks: Vec<u8>,
}

impl IndexEntry {
    /// Whether git holds exactly this content for the file.
    pub fn has_content(&self, content: &[u8]) -> bool {
        let mut hash = Context::new(algorithm(self.object_id.len() == SHA256.output_len()));
        hash.update(format!("blob {}\0", content.len()).as_bytes());
        hash.update(content);
        hash.finish().as_ref() == self.object_id
    }
}

fn algorithm(is_sha256: bool) -> &'static Algorithm {
    if is_sha256 {
        &SHA256
    } else {
        &SHA1_FOR_LEGACY_USE_ONLY
    }
}

/// The tracked files whose paths are `wanted`. `None` if the index is not understood.
pub(crate) fn tracked(
    index: &[u8],
    is_sha256: bool,
    wanted: impl Fn(&[u8]) -> bool,
) -> Option<Vec<(Vec<u8>, IndexEntry)>> {
    let mut rest = index.strip_prefix(b"DIRC")?;
    let version = number(rest.split_off(..4)?)?;
    let count = number(rest.split_off(..4)?)?;
    let mut files = Vec::new();
    let mut path = Vec::new();
    for _ in 0..count {
        let length_before = rest.len();
        let stat = rest.split_off(..STAT_BYTES)?;
        let object_id = rest.split_off(..algorithm(is_sha256).output_len())?;
        let has_more_flags = rest.first()? & HAS_MORE_FLAGS != 0;
        let flags = rest.split_off(..if has_more_flags { 4 } else { 2 })?;
        let is_skipped = has_more_flags && flags[2] & SKIP_WORKTREE != 0;
        // Version 4 gives a path as a change to the end of the one before, and has no padding.
        let dropped = if version == 4 {
            offset(&mut rest)?
        } else {
            path.len()
        };
        path.truncate(path.len().checked_sub(dropped)?);
        let name = std::ffi::CStr::from_bytes_until_nul(rest).ok()?.to_bytes();
        path.extend_from_slice(name);
        rest.split_off(..=name.len())?;
        if version != 4 {
            let length = length_before - rest.len();
            rest.split_off(..length.next_multiple_of(8) - length)?;
        }
        if path.len() <= 4096 && wanted(&path) {
            let size = number(&stat[STAT_BYTES - 4..])?;
            let modified_seconds = number(&stat[8..12])?;
            files.push((
                path.clone(),
                IndexEntry {
                    size,
                    modified_seconds,
                    is_skipped,
                    object_id: object_id.into(),
                    marks: [&stat[24..28], flags].concat(),
                },
            ));
        }
    }
    Some(files)
}

/// What an index stages, without the times and inodes that git notes beside it. `None` if it is not a whole index.
pub fn staged_in_index(index: &[u8]) -> Option<Vec<u8>> {
    let ends_in_checksum = |is_sha256: &bool| {
        let algorithm = algorithm(*is_sha256);
        let (body, checksum) = index.split_at(index.len().saturating_sub(algorithm.output_len()));
        ring::digest::digest(algorithm, body).as_ref() == checksum
    };
    let is_sha256 = [false, true].into_iter().find(ends_in_checksum)?;
    let mut staged = Vec::new();
    for (path, entry) in tracked(index, is_sha256, |_| true)? {
        // A split index leaves out the names that its shared part has.
        if path.is_empty() {
            return None;
        }
        staged.extend([&path[..], &[0], &entry.marks, &entry.object_id].concat());
    }
    Some(staged)
}

fn number(bytes: &[u8]) -> Option<u32> {
    Some(u32::from_be_bytes(bytes.try_into().ok()?))
}

/// git's variable-length number.
fn offset(rest: &mut &[u8]) -> Option<usize> {
    let mut value = 0usize;
    loop {
        let byte = *rest.split_off_first()?;
        value = value.checked_add(usize::from(byte & 0x7F))?;
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(128)?;
    }
}
