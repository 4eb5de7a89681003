pub(super) fn panic_at_mark(_: &[u8]) {}
