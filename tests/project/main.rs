//! Holds the project to what it says of itself: its layers, its promised names and its links.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

#[test]
fn a_module_uses_only_those_before_it() {
    let order = ["base", "meter", "analysis", "config", "net", "export", "proxy", "view", "cli"];
    for (index, module) in order.iter().enumerate() {
        let root = Path::new("src").join(module);
        let sources = files(&root).into_iter().chain([root.with_extension("rs")]);
        for file in sources.filter(|file| !file.ends_with("tests.rs")) {
            for used in read(&file).split("crate::").skip(1).map(first_word) {
                assert!(order[..=index].contains(&used), "{} uses `{used}`", file.display());
            }
        }
    }
}

/// The unit tests of `config`, `metrics` and `record` hold these pages to the code.
#[test]
fn every_released_name_is_still_there() {
    let mut names = BTreeSet::new();
    for command in ["", "check", "demo", "report", "compare", "budget"] {
        for word in options(command) {
            names.insert(format!("tokentap {command} {word}").replace("  ", " "));
        }
    }
    for page in ["metrics", "request-log", "measures"] {
        for row in rows(&read(format!("docs/{page}.md"))) {
            let labels = if row[0].contains("tokentap_") { row[1] } else { "" };
            names.insert(format!("{page}: {} {labels}", row[0]).replace('`', "").trim_end().into());
        }
    }
    let released: BTreeSet<String> =
        read("tests/data/names.txt").lines().map(String::from).collect();
    assert_eq!(released.difference(&names).collect::<Vec<_>>(), [""; 0], "released, and gone");
    let new: Vec<&str> = names.difference(&released).map(String::as_str).collect();
    assert!(new.is_empty(), "add to tests/data/names.txt:\n{}", new.join("\n"));
}

#[test]
fn every_flag_and_variable_is_documented() {
    for (command, pages) in [
        ("", &["configuration"][..]),
        ("check", &["configuration"]),
        ("report", &["reports", "configuration"]),
        ("compare", &["reports", "configuration"]),
        ("budget", &["reports"]),
    ] {
        let text: String = pages.iter().map(|page| read(format!("docs/{page}.md"))).collect();
        let is_objective =
            |option: &&String| option.to_lowercase().replace("slots", "").contains("slo");
        for option in options(command).iter().filter(|it| command.is_empty() || !is_objective(it)) {
            assert!(text.contains(option), "{command} {option}");
        }
    }
}

#[test]
fn every_link_leads_somewhere() {
    let top = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md"].map(PathBuf::from);
    let pages =
        files(Path::new("docs")).into_iter().filter(|file| file.extension().unwrap() == "md");
    for page in pages.chain(top) {
        let text = read(&page);
        for link in text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()) {
            let (path, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target =
                if path.is_empty() { page.clone() } else { page.parent().unwrap().join(path) };
            let is_there = target.exists()
                && (anchor.is_empty() || anchors(&read(&target)).any(|it| it == anchor));
            assert!(is_there || link.starts_with("https://"), "{}: {link}", page.display());
        }
    }
}

/// The flags and variables that a command's help defines.
fn options(command: &str) -> BTreeSet<String> {
    let mut program = Command::new(env!("CARGO_BIN_EXE_tokentap"));
    let help =
        program.env_clear().args(command.split_whitespace()).arg("--help").output().unwrap().stdout;
    let help = String::from_utf8(help).unwrap();
    let flags = help.lines().filter_map(|line| line.strip_prefix("      --"));
    let flags = flags.map(|line| format!("--{}", line.split(' ').next().unwrap()));
    flags.chain(help.split("[env:").skip(1).map(|rest| first_word(rest).into())).collect()
}

fn anchors(page: &str) -> impl Iterator<Item = String> {
    page.lines().filter(|line| line.starts_with('#')).map(|heading| {
        let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    })
}

/// The cells of each table row that begins with a name in code.
fn rows(page: &str) -> impl Iterator<Item = Vec<&str>> {
    let rows = page.lines().filter(|line| line.starts_with("| `"));
    rows.map(|row| row[1..].split('|').map(str::trim).collect())
}

fn first_word(text: &str) -> &str {
    text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// Tests run in the package's folder.
fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.as_ref().display()))
}
