//! Server-sent events give the same pieces however they are cut, and with any line ending.

#![no_main]

use tokentap::internals::meter::wire::framing::sse::{Piece, Sse};
use tokentap_fuzz::however_cut;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [cut, body @ ..] = input else { return };
    let pieces = read(body, *cut);
    if !body.contains(&b'\r') {
        let lines: Vec<_> = body.split(|&byte| byte == b'\n').collect();
        assert_eq!(read(&lines.join(&b"\r"[..]), *cut), pieces);
        assert_eq!(read(&lines.join(&b"\r\n"[..]), *cut), pieces);
    }
});

fn read(body: &[u8], cut: u8) -> Vec<u8> {
    however_cut(body, cut, |parts| {
        let mut sse = Sse::default();
        let mut seen = Vec::new();
        let mut note = |piece: Piece<'_>| match piece {
            Piece::Data(data) => seen.extend_from_slice(data),
            other => seen.extend_from_slice(format!("\n{other:?}\n").as_bytes()),
        };
        for part in parts {
            sse.feed(part, &mut note);
        }
        sse.finish(&mut note);
        seen
    })
}
