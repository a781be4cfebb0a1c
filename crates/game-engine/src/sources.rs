//! From the attention of a few heads to the sentences that a chunk drew on.

use std::ops::Range;
use std::sync::Arc;

use game_kernels::Probe;

use crate::{Source, Span};

const MAX_SOURCES: usize = 3;
/// A sentence with less than this share of the best one's weight is not worth a reader's look.
const MIN_SHARE: f32 = 0.2;

/// One prompt's candidates.
pub struct Sources {
    pub probe: Arc<Probe>,
    /// Each with its index among the probe's spans. The other spans are the gaps between them.
    sentences: Vec<(Span, usize)>,
}

impl Sources {
    /// Each sentence comes with its tokens. They are in order, apart, and in the context after the sink.
    pub fn new(heads: &[usize], sentences: &[(Span, Range<usize>)], context_len: usize) -> Self {
        let inner = sentences.iter().flat_map(|(_, tokens)| [tokens.start, tokens.end]);
        let mut edges: Vec<_> = [1].into_iter().chain(inner).chain([context_len.max(1)]).collect();
        edges.dedup();
        let index = |start| edges.partition_point(|&edge| edge < start);
        let sentences = sentences.iter().map(|(span, tokens)| (*span, index(tokens.start))).collect();
        Self { probe: Arc::new(Probe { heads: heads.to_vec(), edges }), sentences }
    }

    /// Best first. `masses` are summed over a chunk's rows. With `all`, none is left out, and each has its heads' masses.
    pub fn rank(&self, masses: &[f32], all: bool) -> Vec<Source> {
        let total = masses.iter().sum::<f32>().max(f32::MIN_POSITIVE);
        let source = |&(span, index): &(Span, usize)| {
            let heads = masses[index..].iter().step_by(self.probe.spans().len());
            let weight = (heads.clone().sum::<f32>() / total).min(1.0);
            Source { span, weight, heads: all.then(|| heads.copied().collect()) }
        };
        let mut sources: Vec<_> = self.sentences.iter().map(source).collect();
        sources.sort_by(|a, b| b.weight.total_cmp(&a.weight));
        if !all {
            let least = MIN_SHARE * sources.first().map_or(0.0, |best| best.weight);
            sources.truncate(MAX_SOURCES);
            sources.retain(|source| source.weight > least);
        }
        sources
    }
}
