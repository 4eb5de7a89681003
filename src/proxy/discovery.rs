//! Asks each upstream about itself, off the traffic threads.

use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio::sync::Notify;

use super::tokens::Tokenizer;
use crate::meter::record::ServerFacts;
use crate::net::upstream::Endpoint;

/// An upstream of one configuration, with what is known of the server behind it.
pub struct Server {
    pub endpoint: Arc<Endpoint>,
    known: ArcSwap<Known>,
    unreachable: Notify,
}

impl Server {
    /// Starts with the facts that are configured.
    pub fn new(endpoint: Arc<Endpoint>) -> Arc<Self> {
        let known = Known { facts: endpoint.config.declared().into(), tokenizer: None };
        Arc::new(Self { endpoint, known: ArcSwap::from_pointee(known), unreachable: Notify::new() })
    }

    /// Takes no lock, so each request may call it.
    pub fn known(&self) -> Arc<Known> {
        self.known.load_full()
    }

    /// Makes discovery ask again, since what comes back may be another server.
    pub fn report_unreachable(&self) {
        self.unreachable.notify_one();
    }
}

/// What is known of a server at one moment.
pub struct Known {
    /// The configured facts, and the discovered ones where none is configured.
    pub facts: Arc<ServerFacts>,
    /// The tokenizer that the server named, for the models that no configured one matches.
    pub tokenizer: Option<Arc<Tokenizer>>,
}

impl Known {
    /// Says what is missing, and which flag supplies it. It is `None` if no flag is known to help.
    pub fn advice(&self, gap: Gap) -> Option<String> {
        match gap {
            Gap::ExactCounts => {
                Some("Token counts are estimates: give the tap --tokenizer.".into())
            }
            Gap::CachedCounts => None,
        }
    }
}

/// Something that the tap lacks for its numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gap {
    ExactCounts,
    CachedCounts,
}
