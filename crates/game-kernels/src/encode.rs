//! The operations that the judge's DeBERTa encoder is written over.

use std::ops::Range;

use crate::{Result, Weights};

/// One layer's disentangled attention over packed sequences.
pub struct Disentangled<'a, Rows> {
    pub heads: usize,
    pub qkv: &'a Rows,
    /// The relative positions' embeddings, through the same projection.
    pub positions: &'a Rows,
    /// The row of `positions` for each distance from key to query, rising. Distance 0 is the middle one.
    pub buckets: &'a [usize],
    pub sequences: &'a [Range<usize>],
    /// How many of each sequence's first rows need an output.
    pub queries: usize,
}

pub trait Encode: Send {
    type Matrix: Send;
    /// In f32, one row per token.
    type Rows: Default + Send;

    /// Past this many rows at once, the products gain nothing.
    const BATCH_ROWS: usize;

    fn matrix(&self, weights: &Weights) -> Result<Self::Matrix>;

    fn write(&mut self, values: &[f32], width: usize, out: &mut Self::Rows) -> Result<()>;

    fn read(&mut self, x: &Self::Rows) -> Result<Vec<f32>>;

    fn select(&mut self, x: &Self::Rows, rows: &[usize], out: &mut Self::Rows) -> Result<()>;

    fn linear(&mut self, x: &Self::Rows, matrix: &Self::Matrix, out: &mut Self::Rows) -> Result<()>;

    fn add_linear(&mut self, x: &Self::Rows, matrix: &Self::Matrix, residual: &mut Self::Rows) -> Result<()>;

    /// `norm` has two rows: the weights, and the biases.
    fn layer_norm(&mut self, x: &mut Self::Rows, norm: &Self::Rows, eps: f32) -> Result<()>;

    fn gelu(&mut self, x: &mut Self::Rows) -> Result<()>;

    fn attend(&mut self, attention: &Disentangled<Self::Rows>, out: &mut Self::Rows) -> Result<()>;
}
