//! Random bytes, which come from the trial's seed.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::atomic::Ordering::SeqCst;

use crate::scheduler::Me;

impl Me {
    /// Fills a buffer from SplitMix64. Threads take turns, so one generator serves them all and still repeats.
    pub unsafe fn fill_random(self, buffer: *mut c_void, length: usize) -> isize {
        const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
        for start in (0..length).step_by(8) {
            let mut bits = self.clock.random.fetch_add(STEP, SeqCst).wrapping_add(STEP);
            bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            let bytes = (bits ^ (bits >> 31)).to_le_bytes();
            buffer.cast::<u8>().add(start).copy_from(bytes.as_ptr(), bytes.len().min(length - start));
        }
        length as isize
    }
}

intercept! {
    fn getrandom(buffer: *mut c_void, length: usize, flags: c_uint) -> isize = |me, _| me.fill_random(buffer, length);

    fn getentropy(buffer: *mut c_void, length: usize) -> c_int = |me, _| {
        me.fill_random(buffer, length);
        0
    };
}
