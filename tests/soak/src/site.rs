//! The files that are served, and what they must contain.

use anyhow::Result;
use fastrand::Rng;

/// Files up to 4 MiB, two for each power of two.
const SIZE_BITS: u32 = 22;
/// More than a stream's window, so the server is still sending when the first bytes have come.
const LONG_FILE: usize = 3 << 20;

pub(crate) struct File {
    pub(crate) name: String,
    pub(crate) contents: Vec<u8>,
}

pub(crate) struct Site {
    pub(crate) published: quicpath_lab::Site,
    /// The long one is first, and the others are in the order of their sizes.
    files: Vec<File>,
}

impl Site {
    pub(crate) fn new(rng: &mut Rng) -> Result<Self> {
        let published = quicpath_lab::Site::new()?;
        let mut sizes = vec![LONG_FILE, 0];
        sizes.extend((0..SIZE_BITS).flat_map(|bits| [1 << bits, rng.usize(1 << bits..2 << bits)]));
        let mut files = Vec::new();
        for (index, size) in sizes.into_iter().enumerate() {
            let (name, mut contents) = (format!("{index}-{size}"), vec![0; size]);
            rng.fill(&mut contents);
            published.put(&name, &contents)?;
            files.push(File { name, contents });
        }
        Ok(Self { published, files })
    }

    pub(crate) fn any_file(&self, rng: &mut Rng) -> &File {
        &self.files[rng.usize(..self.files.len())]
    }

    /// One that fits a datagram.
    pub(crate) fn small_file(&self, rng: &mut Rng) -> &File {
        &self.files[rng.usize(1..20)]
    }

    pub(crate) fn long_file(&self) -> &File {
        &self.files[0]
    }
}
