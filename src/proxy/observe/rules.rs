//! The part of the configuration that says how requests are observed.

use std::sync::Arc;

use hyper::Method;

use crate::config::{
    Config, Error, LabelConfig, LabelForm, LabelSource, RouteConfig, TokenizerConfig,
};
use crate::meter::Keep;
use crate::meter::slo::Classes;
use crate::meter::wire::{Route, WantedField};
use crate::proxy::discovery::Known;
use crate::proxy::tokens::{Tokenizer, TokenizerCache};

/// The routes, classes, labels and tokenizers of one configuration. A request keeps those that it
/// started with.
pub struct Rules {
    pub(super) instance: Arc<str>,
    pub(super) classes: Classes,
    pub(super) labels: LabelConfig,
    /// The fields that labels come from, in the order of those labels. `None` if there is none.
    pub(super) fields: Option<Arc<[WantedField]>>,
    /// Whether any class has a `min_body_size`.
    pub(super) matches_size: bool,
    /// The names of the headers that any class matches on.
    pub(super) class_headers: Vec<String>,
    /// The share of requests without a parent that get a span. `None` if there is no collector.
    pub(super) span_share: Option<f64>,
    routes: Vec<RouteConfig>,
    tokenizers: Vec<(TokenizerConfig, Arc<Tokenizer>)>,
}

/// Why a request is not metered.
pub(super) enum Unmetered {
    /// It is no POST, or its route is `off`.
    AsMeant,
    /// It is a POST, and so may be inference in an API that the tap does not know.
    UnknownPath,
}

impl Rules {
    /// Loads the tokenizers, and adds a notice to `config` for each that lacks a chat template.
    pub fn load(config: &mut Config, cache: &mut TokenizerCache) -> Result<Self, Error> {
        let mut tokenizers = Vec::new();
        for entry in &config.tokenizers {
            let location = &entry.source.location;
            let tokenizer = cache
                .load(&entry.source.value, &entry.folder)
                .map_err(|problem| location.error(problem))?;
            if !tokenizer.has_chat_template() {
                let warning = "it has no chat template, so chat prompts are estimated; \
                              put tokenizer_config.json or chat_template.jinja beside it";
                config.warnings.push(location.error(warning).into());
            }
            tokenizers.push((entry.clone(), tokenizer));
        }

        let conditions = config.classes.iter().flat_map(|class| &class.matches.headers);
        let mut class_headers: Vec<String> = conditions.map(|(name, _)| name.clone()).collect();
        class_headers.sort();
        class_headers.dedup();
        let mut fields = Vec::new();
        for label in &config.labels.custom {
            if let LabelSource::Field(path) = &label.source {
                let is_hashed = label.form != LabelForm::Plain;
                fields.push(WantedField { path: path.clone(), is_hashed });
            }
        }
        Ok(Self {
            instance: config.instance.clone(),
            classes: config.classes.clone(),
            labels: config.labels.clone(),
            fields: (!fields.is_empty()).then(|| fields.into()),
            matches_size: config.classes.iter().any(|class| class.matches.min_body_size > 0),
            class_headers,
            span_share: config.otlp.as_ref().map(|otlp| otlp.sample),
            routes: config.routes.clone(),
            tokenizers,
        })
    }

    /// The route by which a request is metered.
    pub(super) fn route(&self, method: &Method, path: &str) -> Result<Route, Unmetered> {
        if method != Method::POST {
            return Err(Unmetered::AsMeant);
        }
        match self.routes.iter().find(|route| route.path.matches(path)) {
            Some(route) => route.api.map(|api| Route::of_api(api, path)).ok_or(Unmetered::AsMeant),
            None => Route::find(path).ok_or(Unmetered::UnknownPath),
        }
    }

    /// Whether a route says that this path is not metered.
    pub fn is_off(&self, path: &str) -> bool {
        let route = self.routes.iter().find(|route| route.path.matches(path));
        route.is_some_and(|route| route.api.is_none())
    }

    /// Whether any tokenizer may count the requests to this server.
    pub fn has_tokenizer(&self, server: &Known) -> bool {
        !self.tokenizers.is_empty() || server.tokenizer.is_some()
    }

    /// The tokenizer for this model, and which text the meter must keep for it. One that is configured
    /// goes before the server's own.
    pub(super) fn tokenizer<'a>(
        &'a self,
        server: &'a Known,
        model: Option<&str>,
    ) -> Option<(&'a Arc<Tokenizer>, Keep)> {
        let configured = self.tokenizers.iter().find(|(entry, _)| match &entry.model {
            Some(pattern) => model.is_some_and(|model| pattern.matches(model)),
            None => true,
        });
        match configured {
            Some((entry, tokenizer)) if entry.is_preferred => Some((tokenizer, Keep::Everything)),
            Some((_, tokenizer)) => Some((tokenizer, Keep::UnlessReported)),
            None => Some((server.tokenizer.as_ref()?, Keep::UnlessReported)),
        }
    }
}
