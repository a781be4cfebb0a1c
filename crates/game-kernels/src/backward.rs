//! The backward pass, which gives the gradient of an edit. The weights stay frozen.

use game_core::HeadEdit;

use crate::{Batch, Ops, Result};

/// What one row of logits should move towards. The objective is its sum over rows:
/// `weight · log q(token) − anchor_weight · KL(anchor ‖ q)`.
#[derive(Clone, Debug, Default)]
pub struct Pull {
    pub token: u32,
    pub weight: f32,
    /// Distinct tokens with their log-probabilities. All the others count as one more outcome.
    pub anchor: Vec<(u32, f32)>,
    pub anchor_weight: f32,
}

/// Each method undoes the operation of [`Ops`] that it is named for, and they must be called in the
/// reverse of that order. Gradients reach only a batch's own rows: earlier keys are constants.
pub trait Backward<O: Ops> {
    /// While on, operations keep what their gradients need. Turning it off forgets all that.
    fn record(&mut self, on: bool);

    fn zeros(&mut self, rows: usize, width: usize, out: &mut O::Rows) -> Result<()>;

    fn pick_backward(&mut self, pulls: &[Pull], out: &mut O::Rows) -> Result<()>;

    fn linear_backward(&mut self, gradient: &O::Rows, matrix: &O::Matrix, out: &mut O::Rows) -> Result<()>;

    /// Adds to the rows of `residual`, from `first` on.
    fn rms_norm_backward(
        &mut self,
        gradient: &O::Rows,
        weight: &O::Vector,
        first: usize,
        residual: &mut O::Rows,
    ) -> Result<()>;

    /// Once layer 0 is done, every layer's gradient, summed over rows, has been added to `edit`.
    fn attend_backward(
        &mut self,
        layer: usize,
        batch: &Batch,
        gradient: &O::Rows,
        out: &mut O::Rows,
        edit: &mut [HeadEdit],
    ) -> Result<()>;

    fn store_backward(&mut self, qk_norm: Option<&[O::Vector; 2]>, gradient: &mut O::Rows) -> Result<()>;
}
