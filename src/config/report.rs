//! Reads the part of the file that `tokentap report` and `tokentap compare` use.

use std::path::Path;

use super::classes;
use super::error::Error;
use super::flags::SloFlags;
use super::section::Section;
use super::source::Source;
use super::upstream::Upstream;
use crate::meter::slo::Classes;

/// This is what a report takes from the file and the flags.
pub struct ReportConfig {
    /// The classes to judge the requests by again. It is `None` if no objectives were given.
    pub classes: Option<Classes>,
    pub upstreams: Vec<Upstream>,
    /// Warnings about objectives that are valid, but probably not what was meant.
    pub warnings: Vec<String>,
}

impl ReportConfig {
    /// Reads only the classes and upstreams, so the file need not be enough to run a proxy.
    pub fn load(file: Option<&Path>, slo: &SloFlags) -> Result<Self, Error> {
        let source = Source::open(file)?;
        let document = source.parse()?;
        let top = Section::top(&source, &document)?;
        let upstreams =
            top.tables("upstream")?.iter().map(Upstream::read).collect::<Result<_, _>>()?;
        let mut warnings = Vec::new();
        let classes = classes::read_all(&top, slo, None, &mut warnings)?;
        for table in top.tables("slo")? {
            table.warn_of_slips(&mut warnings);
        }
        let judges_again = file.is_some() || !slo.is_empty();
        Ok(Self { classes: judges_again.then_some(classes), upstreams, warnings })
    }
}
