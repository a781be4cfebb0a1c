use game_core::HeadStats;

use crate::{Backward, Batch, Pick, Picked};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
    #[error("cannot reserve {bytes} bytes of memory: {cause}")]
    Memory { bytes: usize, cause: std::io::Error },
    /// From [`Weights::read`].
    #[error("{0}")]
    Read(String),
    #[error("{0}")]
    Isa(String),
    #[error("{0}")]
    Cuda(String),
}

/// How weights and the KV cache are held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum Precision {
    Bf16,
    F16,
    F32,
    Int8,
}

/// Rotary embeddings. A head's dimensions past `2 * frequencies.len()` are not rotated.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub frequencies: Vec<f32>,
    /// LongRoPE's second set, for sequences that outgrow the model's original context.
    pub long_frequencies: Option<Vec<f32>>,
    /// A factor on each sine and cosine.
    pub scale: f32,
}

impl Rope {
    /// The (sine, cosine) of each frequency at `position`.
    pub(crate) fn at(&self, position: usize, long: bool) -> impl Iterator<Item = (f32, f32)> {
        let frequencies = self.long_frequencies.as_ref().filter(|_| long).unwrap_or(&self.frequencies);
        frequencies.iter().map(move |frequency| {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            (sin * self.scale, cos * self.scale)
        })
    }
}

/// The shape of attention.
#[derive(Clone, Debug, PartialEq)]
pub struct Geometry {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Per layer, how many keys a query sees, its own included.
    pub windows: Vec<Option<usize>>,
    pub rope: Rope,
    pub norm_eps: f32,
}

impl Geometry {
    pub fn layers(&self) -> usize {
        self.windows.len()
    }

    /// The first key that a query at `position` sees.
    pub(crate) fn first_visible(&self, layer: usize, position: usize) -> usize {
        self.windows[layer].map_or(0, |window| (position + 1).saturating_sub(window))
    }
}

/// Fills a buffer with whole rows, from the given one on.
type ReadRows<'a> = dyn Fn(usize, &mut [f32]) -> Result<()> + Sync + 'a;

/// A linear layer to load, one row per output. Rows are read on demand, so that no second copy is held.
pub struct Weights<'a> {
    pub rows: usize,
    pub columns: usize,
    pub bias: Option<Vec<f32>>,
    /// Whether the rows are a gate's followed by as many of an up projection's, and the layer's output is their SwiGLU.
    pub gated: bool,
    pub read: &'a ReadRows<'a>,
}

/// A back end. It owns the KV cache, and writes into buffers that the decoder reuses from step to step.
pub trait Ops: Send {
    type Matrix: Send;
    type Vector: Send;
    /// Activations, one row per token.
    type Rows: Default + Send;

    /// Rows whose logits are held at once, which bounds the memory of scoring a prompt.
    const LOGIT_ROWS: usize = 48;

    fn matrix(&self, weights: &Weights) -> Result<Self::Matrix>;

    fn vector(&self, values: Vec<f32>) -> Result<Self::Vector>;

    /// Starts a step: copies blocks, and prepares what all layers share.
    fn begin(&mut self, batch: &Batch) -> Result<()>;

    fn embed(&mut self, table: &Self::Matrix, batch: &Batch, out: &mut Self::Rows) -> Result<()>;

    fn rms_norm(&mut self, x: &Self::Rows, weight: &Self::Vector, out: &mut Self::Rows) -> Result<()>;

    fn linear(&mut self, x: &Self::Rows, matrix: &Self::Matrix, out: &mut Self::Rows) -> Result<()>;

    /// Adds the output of a linear layer with no gate to `residual`.
    fn add_linear(&mut self, x: &Self::Rows, matrix: &Self::Matrix, residual: &mut Self::Rows) -> Result<()>;

    /// Normalizes and rotates the queries and keys of `qkv`, and caches its keys and values.
    fn store(
        &mut self,
        layer: usize,
        batch: &Batch,
        qk_norm: Option<&[Self::Vector; 2]>,
        qkv: &mut Self::Rows,
    ) -> Result<()>;

    /// Attention under each row's edit, for the rows listed in `queries`, which ascend.
    fn attend(
        &mut self,
        layer: usize,
        batch: &Batch,
        queries: &[usize],
        qkv: &Self::Rows,
        out: &mut Self::Rows,
    ) -> Result<()>;

    /// Keeps the residual stream `x`, which has all of the batch's rows, for [`Ops::hidden`].
    fn watch(&mut self, batch: &Batch, x: &Self::Rows) -> Result<()>;

    fn select(&mut self, x: &Self::Rows, rows: &[usize], out: &mut Self::Rows) -> Result<()>;

    /// Chooses a token from each row of `logits`.
    fn pick(&mut self, logits: &Self::Rows, picks: &[&Pick]) -> Result<Vec<Picked>>;

    /// This step's statistics, layer-major, for a row that asked for them.
    fn stats(&self, row: usize) -> &[HeadStats];

    /// This step's attention mass on each probed span. [`Batch::masses`] finds a row's.
    fn masses(&self) -> &[f32];

    /// What [`Ops::watch`] kept in this step, for a row that asked for statistics.
    fn hidden(&self, row: usize) -> &[f32];

    /// `None` for a back end that has no backward pass.
    fn backward(&mut self) -> Option<&mut dyn Backward<Self>>
    where
        Self: Sized,
    {
        None
    }
}
