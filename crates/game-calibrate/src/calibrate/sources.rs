//! Draws answers with every head probed, and keeps the few heads that name their sources.

use game_core::Profile;
use game_engine::Request;

use super::{BATCH, Run};
use crate::answer::Answer;
use crate::dataset::Row;
use crate::source_heads::{Example, choose, examples, share_on_source};

/// The heads that look at a source stand far out, so few rows find them.
pub const MAX_ROWS: usize = 100;

impl Run<'_> {
    pub(super) fn source_heads(&mut self, profile: &Profile, rows: &[Row]) -> anyhow::Result<Vec<usize>> {
        let source_heads = (0..self.model.all_heads()).collect();
        let engine = self.engine.with_profile(Profile { source_heads, ..profile.clone() })?;
        let mut found = Vec::new();
        for (step, batch) in rows[..rows.len().min(MAX_ROWS)].chunks(BATCH).enumerate() {
            let name = format!("sources-{step}");
            let cases = self.cases(batch, rows, &mut self.rng(&name))?;
            found.extend(self.journal.entry::<Vec<Example>>(&name, || {
                let answers = Answer::to_all(cases.iter().map(|case| {
                    (&engine, Request { sources: true, features: true, ..case.request.clone() })
                }))?;
                Ok(cases.iter().zip(&answers).flat_map(|(case, answer)| examples(case, answer)).collect())
            })?);
            self.progress.advance(batch.len(), "picking heads for sources");
        }
        let (training, held_out) = found.split_at(found.len() * 3 / 4);
        if let Some(share) = share_on_source(held_out, &choose(training)) {
            self.record("source heads' attention on the source", share);
        }
        Ok(choose(&found))
    }
}
