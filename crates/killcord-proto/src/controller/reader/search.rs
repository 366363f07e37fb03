//! Finding records and workers by any part of what they say.

use crate::base::scope::Scope;
use crate::base::spec::Spec;
use crate::store::record::Record;

pub(super) struct Search {
    text: String,
    /// A scope is also found in what covers it.
    scope: Option<Scope>,
}

impl Search {
    /// Nothing typed finds everything.
    pub fn new(typed: Option<&str>) -> Self {
        let text = typed.unwrap_or_default().trim().to_lowercase();
        Self { scope: Scope::parse(&text).ok(), text }
    }

    pub fn is_empty(&self) -> bool {
        self.text.is_empty()
    }

    pub fn finds_text(&self, text: &str) -> bool {
        self.is_empty() || text.to_lowercase().contains(&self.text)
    }

    pub fn finds_record(&self, record: &Record) -> bool {
        let covers = |(on, typed): (&Scope, &Scope)| on.covers(typed);
        self.is_empty()
            || self.finds_text(&record.summary())
            || record.restricted_scope().zip(self.scope.as_ref()).is_some_and(covers)
    }

    pub fn finds_worker(&self, spec: &Spec) -> bool {
        self.finds_text(&spec.name) || spec.scopes.iter().any(|own| self.finds_text(own.as_str()))
    }
}
