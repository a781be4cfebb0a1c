//! The decoder's step in reverse.

use game_core::HeadEdit;
use game_kernels::{Batch, Ops, Pull};

use super::Decoder;
use crate::Result;

impl<O: Ops> Decoder<O> {
    /// The gradient of the edit, layer-major, for the step that has just been recorded.
    pub(super) fn backward(&mut self, batch: &Batch, pulls: &[Pull]) -> Result<Vec<HeadEdit>> {
        assert_eq!(pulls.len(), batch.rows().len());
        let ops = self.ops.backward().expect("the step was recorded");
        let [hidden, a, b] = &mut self.buffers;
        ops.zeros(pulls.len(), self.hidden_size, hidden)?;
        for (index, pulls) in pulls.chunks(O::LOGIT_ROWS).enumerate().rev() {
            ops.pick_backward(pulls, a)?;
            ops.linear_backward(a, self.lm_head.as_ref().unwrap_or(&self.embed_tokens), b)?;
            ops.rms_norm_backward(b, &self.norm, index * O::LOGIT_ROWS, hidden)?;
        }

        let mut gradient = vec![HeadEdit::default(); self.layers.len() * self.heads];
        for (index, layer) in self.layers.iter().enumerate().rev() {
            ops.linear_backward(hidden, &layer.down_proj, b)?;
            ops.linear_backward(b, &layer.gate_up_proj, a)?;
            ops.rms_norm_backward(a, &layer.post_attention_layernorm, 0, hidden)?;
            ops.linear_backward(hidden, &layer.o_proj, a)?;
            ops.attend_backward(index, batch, a, b, &mut gradient)?;
            ops.store_backward(layer.qk_norm.as_ref(), b)?;
            ops.linear_backward(b, &layer.qkv_proj, a)?;
            ops.rms_norm_backward(a, &layer.input_layernorm, 0, hidden)?;
        }
        Ok(gradient)
    }
}
