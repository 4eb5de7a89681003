//! The log's scanner reads a line as serde does, whichever line came before.

#![no_main]

use tokentap::internals::export::reader::Scanner;
use tokentap::internals::meter::record::Record;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut scanner = Scanner::default();
    for line in input.split(|&byte| byte == b'\n') {
        let found = read(&mut scanner, line);
        assert_eq!(found, read(&mut Scanner::default(), line));
        if let (Ok(record), [b'{', ..]) = (serde_json::from_slice::<Record>(line), line) {
            match &found[..] {
                [Ok(found)] => assert_eq!(*found, record),
                [Err(reason)] => assert!(reason.contains("more than a year"), "{reason}"),
                _ => panic!("one record was read as {found:?}"),
            }
        }
    }
});

fn read(scanner: &mut Scanner, line: &[u8]) -> Vec<Result<Record, String>> {
    let mut found = Vec::new();
    scanner.read(line, |record| found.push(record.cloned().map_err(String::from)));
    found
}
