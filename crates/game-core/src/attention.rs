//! What attention accepts and what it reports.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Changes to one query head's scaled scores. Files hold them as `[decay, flat, sink, sharpen]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "[f32; 4]", into = "[f32; 4]")]
pub struct HeadEdit {
    /// Added to every key's score, divided by the key's position counted from 1.
    pub decay: f32,
    /// Added to the context's scores, the sink's excepted.
    pub flat: f32,
    /// Added to the sink's score.
    pub sink: f32,
    /// The log of a factor on each context score's distance from the highest. Applied first.
    pub sharpen: f32,
}

impl From<[f32; 4]> for HeadEdit {
    fn from([decay, flat, sink, sharpen]: [f32; 4]) -> Self {
        Self { decay, flat, sink, sharpen }
    }
}

impl From<HeadEdit> for [f32; 4] {
    fn from(edit: HeadEdit) -> Self {
        [edit.decay, edit.flat, edit.sink, edit.sharpen]
    }
}

impl std::ops::AddAssign for HeadEdit {
    fn add_assign(&mut self, other: Self) {
        self.decay += other.decay;
        self.flat += other.flat;
        self.sink += other.sink;
        self.sharpen += other.sharpen;
    }
}

/// One [`HeadEdit`] per layer and query head, layer-major.
pub type Edit = Arc<[HeadEdit]>;

/// Where one query head looked. Everything is 0 where its set of keys is empty.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct HeadStats {
    /// Mass on the first token.
    pub sink: f32,
    /// Mass on the rest of the context.
    pub context: f32,
    /// The largest single weight on the rest of the context.
    pub peak: f32,
    /// The lookback ratio. Kernels compute it, because the mass on generated keys is often too
    /// small to recover by subtracting the others from 1.
    pub lookback: f32,
}
