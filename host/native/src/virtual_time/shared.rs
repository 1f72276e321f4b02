//! The file that holds a clock, which the agent's processes map too.

use std::fs::File;
use std::ops::Deref;
use std::path::Path;

use bulwark_clock::Clock;
use memmap2::MmapRaw;

pub struct SharedClock(MmapRaw);

impl SharedClock {
    pub fn create(path: &Path) -> std::io::Result<Self> {
        let file = File::options().read(true).write(true).create_new(true).open(path)?;
        file.set_len(size_of::<Clock>() as u64)?;
        MmapRaw::map_raw(&file).map(Self)
    }
}

impl Deref for SharedClock {
    type Target = Clock;

    #[expect(unsafe_code, reason = "other processes write this memory")]
    fn deref(&self) -> &Clock {
        // SAFETY: The mapping is aligned and as large as a clock, which is made of atomics alone.
        unsafe { &*self.0.as_ptr().cast() }
    }
}
