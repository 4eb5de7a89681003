//! A form reads the same however it is cut, and each field begins before it has text or ends.

#![no_main]

use tokentap::internals::meter::wire::multipart::{FieldPiece, MAX_LINE, Multipart};
use tokentap_fuzz::however_cut;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [cut, body @ ..] = input else { return };
    // Any bytes can be a content type too.
    Multipart::new(&[b"multipart/form-data;", body].concat());

    however_cut(body, *cut, |pieces| {
        let mut form = Multipart::new(b"multipart/form-data; boundary=ab").unwrap();
        let mut fields = Vec::new();
        let mut open: Option<(Vec<u8>, Vec<u8>)> = None;
        for piece in pieces {
            form.feed(piece, &mut |piece| match piece {
                FieldPiece::Name(name) => {
                    assert!(name.len() <= MAX_LINE);
                    assert_eq!(open.replace((name.into(), Vec::new())), None);
                }
                FieldPiece::Text(text) => open.as_mut().unwrap().1.extend(text),
                FieldPiece::End => fields.push(open.take().unwrap()),
            });
        }
        (fields, open, form.is_done())
    });
});
