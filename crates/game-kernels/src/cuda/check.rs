//! The start-up check: every kernel that a model will use, on the card, against [`Plain`].

use std::sync::Arc;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::matrix::Format;
use super::rows::{Kind, Rows};
use super::{Cuda, Gpu, Workspace};
use crate::trial::{self, Host, Layer, Steps};
use crate::{Error, Geometry, Plain, Precision, Result};

/// Enough rows for two passes of the prefill kernel and several splits, and enough steps to replay a graph.
const STEPS: Steps = Steps { seed: 2, prompt: 80, mixed: 1, decodes: 3 };
/// Bounds the check's time, which is mostly `Plain`'s.
const MAX_GROUP: usize = 8;

impl Host for Cuda {
    fn rows(&mut self, values: &[f32], width: usize) -> Result<Rows> {
        self.upload(values, width, Kind::Wide)
    }

    fn inputs(&mut self, values: &[f32], width: usize) -> Result<Rows> {
        let values: Vec<_> = values.iter().map(|&value| self.format.encode(value)).collect();
        self.upload(&values, width, Kind::Narrow)
    }

    fn values(&mut self, rows: &Rows) -> Result<Vec<f32>> {
        self.finish()?;
        let (buffer, len) = (self.arena.buffer(rows), rows.len * rows.width);
        if rows.kind == Kind::Wide {
            let mut values = vec![0.0; len];
            buffer.read(&mut values)?;
            return Ok(values);
        }
        let mut values = vec![0; len];
        buffer.read(&mut values)?;
        Ok(values.into_iter().map(|bits| self.format.decode(bits)).collect())
    }
}

impl Cuda {
    fn upload<T: bytemuck::Pod>(&mut self, values: &[T], width: usize, kind: Kind) -> Result<Rows> {
        let mut rows = Rows::default();
        self.arena.write(&mut self.queue, &mut rows, kind, [values.len() / width, width])?;
        self.arena.buffer(&rows).write(0, values)?;
        Ok(rows)
    }

    /// The largest [`trial::error`] that rounding explains.
    pub fn tolerance(precision: Precision) -> f32 {
        if matches!(Format::of(precision), Ok(Format::F16)) { 5e-3 } else { 3e-2 }
    }

    /// Fails if a kernel for this precision and head size, cuBLAS or a replayed graph gives a wrong result.
    pub fn check(gpu: &Arc<Gpu>, precision: Precision, model: &Geometry) -> Result<()> {
        let rng = &mut ChaCha8Rng::seed_from_u64(0);
        let geometry = trial::geometry(rng, model.head_dim, 2, (model.heads / model.kv_heads).min(MAX_GROUP));
        // No buffer grows in the later steps, which would discard their graphs.
        let workspace = Workspace { rows: 128, width: (geometry.heads + 4) * geometry.head_dim };
        let cuda = &mut Self::new(gpu, precision, geometry.clone(), STEPS.blocks(), workspace)?;
        let plain = &mut Plain::new(geometry.clone());
        let wrong = |what: &str, how: String| {
            Err(Error::Cuda(format!(
                "the start-up check failed on the GPU ({gpu}): {what} {how}, so answers would be wrong. \
                 Please report this; --device cpu avoids it"
            )))
        };
        let compare = |what: &str, actual: &[f32], expected: &[f32], tolerance: f32| {
            let error = trial::error(actual, expected);
            if error < tolerance {
                Ok(())
            } else {
                wrong(what, format!("are off by {:.2}% of their range", 100.0 * error))
            }
        };
        let tolerance = Self::tolerance(precision);

        let (actual, expected) = (trial::embeddings(cuda, 0, 300)?, trial::embeddings(plain, 0, 300)?);
        compare("embeddings and norms", &actual, &expected, tolerance)?;
        for (rows, gated) in [(1, false), (24, true)] {
            let (layer, x) =
                (Layer::random(rng, 256, 320, true, gated), trial::random(rng, 3 * rows * 256, 2.0));
            // Three steps, so that cuBLAS's launches are captured and replayed.
            let steps: Vec<_> = x.chunks(rows * 256).collect();
            compare("matrix products", &layer.apply(cuda, &steps)?, &layer.apply(plain, &steps)?, tolerance)?;
        }

        let (actual, expected) = (STEPS.run(cuda, &geometry)?, STEPS.run(plain, &geometry)?);
        compare("attention's outputs", &actual[0], &expected[0], tolerance)?;
        compare("attention's statistics", &actual[1], &expected[1], tolerance)?;

        let (actual, expected) = (trial::picks(cuda, 0, 24, 300)?, trial::picks(plain, 0, 24, 300)?);
        if actual.0 != expected.0 {
            return wrong("the sampler's tokens", "differ".into());
        }
        compare("log-probabilities", &actual.1, &expected.1, 1e-4)
    }
}
