//! A decoder inflates within its bounds, gives the same bytes however its input is cut, and
//! returns its window.

#![no_main]

use tokentap::internals::base::budget::Budget;
use tokentap::internals::meter::wire::decode::{DECODER_BUDGET, Decoder, InflationLimit};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [encoding, cut, body @ ..] = input else { return };
    let encoding = ["gzip", "deflate", "br", "zstd"][usize::from(encoding % 4)].as_bytes();
    let budget = Budget::new(DECODER_BUDGET);
    let [whole, in_pieces] = [usize::MAX, usize::from(cut % 16) + 1].map(|size| {
        let mut decoder =
            Decoder::new(Some(encoding), InflationLimit::REQUEST, &budget).unwrap().unwrap();
        let mut decoded = Vec::new();
        let mut emit = |bytes: &[u8]| decoded.extend_from_slice(bytes);
        let result = body.chunks(size).try_for_each(|piece| decoder.feed(piece, &mut emit));
        assert!(decoded.len() <= (4 << 20) + 64 * body.len());
        result.map(|()| decoded)
    });
    assert!(budget.share().grow_to(DECODER_BUDGET));

    // How far a decoder gets in corrupt input, and so whether it has noticed yet, may differ.
    if let (Ok(whole), Ok(in_pieces)) = (whole, in_pieces) {
        assert!(whole == in_pieces, "{} and {} bytes", whole.len(), in_pieces.len());
    }
});
