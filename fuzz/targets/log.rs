//! Any line is refused and leaves nothing behind, or is read the same way every time.
#![no_main]

// The reader belongs to the command, which is not a library.
#[allow(dead_code, unused_imports)]
#[path = "../../src/bin/tickgate/log/mod.rs"]
mod log;

use log::{Batch, Parser};

fn parser() -> Parser {
    Parser::new(Some(jiff::tz::TimeZone::UTC), vec!["cost=n".parse().unwrap()])
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut shared_parser, mut all) = (parser(), Batch::default());
    for line in input.split(|&byte| byte == b'\n') {
        let bytes_before = all.bytes();
        let read = shared_parser.parse(line, (0, 0), &mut all);

        // Neither earlier lines nor a CRLF change what a line means.
        let mut alone = Batch::default();
        assert_eq!(parser().parse(&[line, b"\r\n"].concat(), (0, 0), &mut alone), read);
        assert_eq!(all.bytes() - bytes_before, alone.bytes());
        let Ok(Some(time)) = read else {
            assert_eq!(alone.bytes(), 0);
            continue;
        };
        assert!((631_000_000..4_103_000_000).contains(&(time / log::SECOND)));

        let mut moved = Batch::default();
        all.move_tail(0, &mut moved);
        assert_eq!(moved.lines[0].entry, alone.lines[0].entry);
        assert!(moved.parts(&moved.lines[0]).eq(alone.parts(&alone.lines[0])));
    }
});
