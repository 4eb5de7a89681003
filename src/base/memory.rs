//! Gives memory back to the system.

use tokio::io::ReadBuf;

/// glibc keeps freed memory for the next peak. This asks it to return every page that is unused.
pub fn return_free() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code, reason = "the standard library has no way to ask for this")]
    // SAFETY: `malloc_trim` takes no pointer, is thread-safe and touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Returns the whole pages in the unfilled part of `buffer`. They come back when they are written.
#[cfg(target_os = "linux")]
#[allow(unsafe_code, reason = "the standard library has no way to ask for this")]
pub fn return_unfilled(buffer: &mut ReadBuf<'_>) {
    use rustix::mm::{Advice, madvise};

    // SAFETY: Zeros are all that is put into this part, so no byte becomes uninitialized.
    let unfilled = unsafe { buffer.unfilled_mut() };
    let page = rustix::param::page_size();
    let Some(aligned) = unfilled.get_mut(unfilled.as_ptr().align_offset(page)..) else { return };
    let length = aligned.len() / page * page;
    // SAFETY: These pages lie within a slice that is ours alone. On the heap and the stack the call
    // is the same as writing zeros to them.
    _ = unsafe { madvise(aligned.as_mut_ptr().cast(), length, Advice::LinuxDontNeed) };
}

#[cfg(not(target_os = "linux"))]
pub fn return_unfilled(_: &mut ReadBuf<'_>) {}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn only_whole_unfilled_pages_are_returned() {
        let page = rustix::param::page_size();
        for (filled, unfilled) in [(0, 0), (1, 100), (7, page), (page + 1, 4 * page + 9)] {
            let mut memory = vec![1; 8 * page];
            let start = memory.as_ptr().align_offset(page) + 5;
            let mut buffer = ReadBuf::new(&mut memory[start..start + filled + unfilled]);
            buffer.advance(filled);
            return_unfilled(&mut buffer);

            let first_page = (5 + filled).div_ceil(page);
            let pages = first_page..(5 + filled + unfilled) / page;
            for (index, &byte) in memory.iter().enumerate() {
                let is_returned =
                    index.checked_sub(start - 5).is_some_and(|at| pages.contains(&(at / page)));
                assert_eq!(byte == 0, is_returned, "byte {index} after {filled} and {unfilled}");
            }
        }
    }
}
