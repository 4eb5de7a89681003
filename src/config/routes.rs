//! Reads `[[route]]`, which says how the POSTs to a path are metered.

use strum::VariantArray;

use super::error::Error;
use super::section::Section;
use super::shadow::{self, Cases};
use super::values;
use crate::meter::record::Api;
use crate::meter::slo::Patterns;

/// A route names the API of some paths, and outranks the built-in paths.
#[derive(Clone, Debug)]
pub struct RouteConfig {
    /// It is matched against the whole path, without the query.
    pub path: Patterns,
    /// This is `None` if the paths are not metered.
    pub api: Option<Api>,
}

impl RouteConfig {
    pub(super) fn read_all(
        top: &Section<'_>,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Self>, Error> {
        let mut routes: Vec<Self> = Vec::new();
        for table in top.tables("route")? {
            let patterns = table.one_or_more("path", |text| values::pattern(path(text)?))?;
            let path = Patterns(patterns.ok_or_else(|| table.missing("path", "\"/my/llm/*\""))?);
            let route = Self { path, api: table.required("api", "\"openai_chat\"", api)? };
            if let Some(warning) = route.shadowing(&routes) {
                warnings.push(table.location("path").error(warning).into());
            }
            routes.push(route);
        }
        Ok(routes)
    }

    /// Words the warning if the `earlier` routes take every path of this one.
    fn shadowing(&self, earlier: &[Self]) -> Option<String> {
        let mut cases = Cases::new(earlier);
        cases.split_by_text(Some(&self.path), |route| Some(&route.path))?;
        let takers: Vec<String> = cases.takers().into_iter().map(Self::name).collect();
        Some(shadow::warning(&self.name(), takers.iter().map(String::as_str)))
    }

    fn name(&self) -> String {
        Vec::from_iter(self.path.0.iter().map(ToString::to_string)).join(", ")
    }
}

fn path(text: &str) -> Result<&str, String> {
    if !text.starts_with(['/', '*']) {
        Err("write the whole path from its first slash, such as \"/my/llm/*\"".into())
    } else if text.split_once('?').is_some_and(|(_, query)| query.contains('=')) {
        Err("a route sees no query; remove the ? and all that follows it".into())
    } else {
        Ok(text)
    }
}

fn api(word: &str) -> Result<Option<Api>, String> {
    // A route is for POSTs, and this API has only a WebSocket.
    let apis = Api::VARIANTS.iter().filter(|&&api| api != Api::OpenaiRealtime);
    let mut words: Vec<&str> = apis.map(|api| api.log_word()).collect();
    words.push("off");
    Ok(values::one_of(word, &words)?.parse().ok())
}
