//! Digests of files' contents. A run of zeros counts the same whether or not it is a hole, and a hole is not read.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use ring::digest::{Context, SHA256};
use rustix::fs::SeekFrom;
use rustix::io::Errno;

const BLOCK: usize = 64 << 10;
static ZEROS: [u8; BLOCK] = [0; BLOCK];
/// A larger index is compared as any other file is.
const MAX_INDEX_BYTES: u64 = 512 << 20;

pub(crate) type FileDigest = [u8; 32];

/// git rewrites its index whenever it looks at a work tree, so only what an index stages is compared.
pub(crate) fn may_be_git_index(path: &Path) -> bool {
    let mut names = path.iter();
    path.ends_with("index") && names.any(|name| name.as_encoded_bytes().ends_with(b".git"))
}

pub(crate) fn of_bytes(path: &Path, content: &[u8]) -> FileDigest {
    let mut context = Context::new(&SHA256);
    if may_be_git_index(path)
        && let Some(staged) = shutfast_protect::staged_in_index(content)
    {
        context.update(&staged);
        // No file has this size, so no file's bytes can pass for an index.
        return finish(context, u64::MAX);
    }
    for (number, block) in content.chunks(BLOCK).enumerate() {
        add_block(&mut context, (number * BLOCK) as u64, block);
    }
    finish(context, content.len() as u64)
}

pub(crate) fn of_file(path: &Path, file: &File) -> io::Result<FileDigest> {
    let size = file.metadata()?.len();
    if may_be_git_index(path) && size <= MAX_INDEX_BYTES {
        let mut content = Vec::new();
        rustix::fs::seek(file, SeekFrom::Start(0))?;
        file.take(size).read_to_end(&mut content)?;
        return Ok(of_bytes(path, &content));
    }
    let mut context = Context::new(&SHA256);
    let mut buffer = vec![0; size.min(BLOCK as u64) as usize];
    let mut offset = 0;
    while offset < size {
        offset = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
            Ok(data) if data < size => data - data % BLOCK as u64,
            Ok(_) | Err(Errno::NXIO) => break,
            Err(errno) => return Err(errno.into()),
        };
        let block = &mut buffer[..(size - offset).min(BLOCK as u64) as usize];
        match file.read_exact_at(block, offset) {
            // A process has just cut it short, which a later check of its digest finds.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => break,
            read => read?,
        }
        add_block(&mut context, offset, block);
        offset += BLOCK as u64;
    }
    Ok(finish(context, size))
}

fn add_block(context: &mut Context, offset: u64, block: &[u8]) {
    if block != &ZEROS[..block.len()] {
        context.update(&offset.to_le_bytes());
        context.update(block);
    }
}

fn finish(mut context: Context, size: u64) -> FileDigest {
    context.update(&size.to_le_bytes());
    let digest = context.finish();
    digest.as_ref().try_into().expect("SHA-256 has 32 bytes")
}
