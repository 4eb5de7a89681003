//! Gives freed memory back to the system.

/// glibc keeps freed memory for the next peak. This asks it to return every page that is unused.
pub fn return_free() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code, reason = "the standard library has no way to ask for this")]
    // SAFETY: `malloc_trim` takes no pointer, is thread-safe and touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}
