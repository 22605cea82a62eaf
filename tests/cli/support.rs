use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

/// Midnight UTC on 1 March 2024.
pub const START: u64 = 1_709_251_200;

/// A folder for one test, in which the command runs.
pub struct Site(pub PathBuf);

impl Site {
    /// With `rules.toml`, and nothing on standard input.
    pub fn new(rules: &str) -> Self {
        let test = std::thread::current().name().unwrap().replace("::", "-");
        let site = Self(Path::new(env!("CARGO_TARGET_TMPDIR")).join(test));
        let _ = fs::remove_dir_all(&site.0);
        fs::create_dir_all(&site.0).unwrap();
        site.write("rules.toml", rules).write("stdin", "");
        site
    }

    /// With one limit, named `it`.
    pub fn with_limit(fields: &str) -> Self {
        Self::new(&format!("[limits.it]\n{fields}\n[resources]\nsite = ['it']"))
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        fs::write(self.0.join(name), content).unwrap();
        self
    }

    /// Standard output if it succeeds, and standard error if it fails.
    pub fn run(&self, args: &[&str]) -> Result<String, String> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tickgate"));
        command.current_dir(&self.0).stdin(File::open(self.0.join("stdin")).unwrap());
        let output = command.args(args).output().unwrap();
        let [out, error] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        assert!(!error.contains("panicked"), "{error}");
        assert_eq!(if output.status.success() { &error } else { &out }, "");
        if output.status.success() { Ok(out) } else { Err(error) }
    }

    /// The JSON report on `log`, given on standard input.
    pub fn replay(&self, log: impl AsRef<[u8]>, args: &[&str]) -> Value {
        let args = [&["replay", "rules.toml", "--json"], args].concat();
        serde_json::from_str(&self.write("stdin", log).run(&args).unwrap()).unwrap()
    }
}

/// A line in the combined format, `second` seconds after `START`.
pub fn line(address: &str, second: u64, request: &str, status: u16) -> String {
    let time = jiff::Timestamp::from_second((START + second) as i64).unwrap();
    let time = time.strftime("%d/%b/%Y:%T %z");
    format!("{address} - - [{time}] \"{request} HTTP/1.1\" {status} 12 \"-\" \"curl/8\"\n")
}

pub fn get(address: &str, second: u64) -> String {
    line(address, second, "GET /", 200)
}

/// What a report, or one of its limits, admitted and refused.
pub fn counts(report: &Value) -> (u64, u64) {
    (report["admitted"].as_u64().unwrap(), report["refused"].as_u64().unwrap())
}

#[track_caller]
pub fn assert_has(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in:\n{text}");
}
