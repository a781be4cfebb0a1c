//! The backward pass. Forward operations push what it needs onto a tape, and these pop it.

mod attention;

use game_core::HeadEdit;

use super::dense::Softmax;
use super::matrix::{Matrix, UNIT};
use super::memory::Rows;
use super::simd::{Kernel, LANES, Simd};
use super::{AnyCache, Cpu, for_each_row, math};
use crate::{Backward, Batch, Geometry, Pull, Result};

impl Cpu {
    pub(super) fn save(&mut self, rows: &Rows) {
        self.tape.iter_mut().for_each(|tape| tape.push(rows.copy()));
    }

    fn saved(&mut self) -> Rows {
        self.tape.as_mut().and_then(Vec::pop).expect("the forward pass was recorded")
    }
}

impl Backward<Cpu> for Cpu {
    fn record(&mut self, on: bool) {
        self.tape = on.then(Vec::new);
    }

    fn zeros(&mut self, rows: usize, width: usize, out: &mut Rows) -> Result<()> {
        out.reshape(rows, width).fill(0.0);
        Ok(())
    }

    fn pick_backward(&mut self, pulls: &[Pull], out: &mut Rows) -> Result<()> {
        *out = self.saved();
        for_each_row(out, |row, q| {
            let Pull { token, weight, anchor, anchor_weight } = &pulls[row];
            self.isa.run(Softmax(q, 1.0));
            let listed: Vec<_> =
                anchor.iter().map(|&(token, p)| (token as usize, p.exp(), q[token as usize])).collect();
            listed.iter().for_each(|&(token, ..)| q[token] = 0.0);
            let rest = (1.0 - listed.iter().map(|(_, p, _)| p).sum::<f32>()).max(0.0);
            let factor = anchor_weight * (rest / math::sum(q).max(math::TINY) - 1.0) - weight;
            q.iter_mut().for_each(|q| *q *= factor);
            for (token, p, listed_q) in listed {
                q[token] = anchor_weight * (p - listed_q) - weight * listed_q;
            }
            q[*token as usize] += weight;
        });
        Ok(())
    }

    fn linear_backward(&mut self, gradient: &Rows, matrix: &Matrix, out: &mut Rows) -> Result<()> {
        let gates = matrix.gated.then(|| {
            let mut gates = self.saved();
            for_each_row(&mut gates, |row, gates| {
                self.isa.run(Ungate { gates, gradient: gradient.row(row) })
            });
            gates
        });
        let (x, out) = (gates.as_ref().unwrap_or(gradient), out.reshape(gradient.len, matrix.inputs));
        self.products.multiply(self.isa, x, matrix.transposed(self.isa)?, out, false, None);
        Ok(())
    }

    fn rms_norm_backward(
        &mut self,
        gradient: &Rows,
        weight: &Vec<f32>,
        first: usize,
        residual: &mut Rows,
    ) -> Result<()> {
        let mut x = self.saved();
        for_each_row(&mut x, |row, x| unnorm(x, gradient.row(row), weight, self.geometry.norm_eps));
        residual.values_mut()[first * x.width..].iter_mut().zip(x.values()).for_each(|(sum, x)| *sum += x);
        Ok(())
    }

    fn attend_backward(
        &mut self,
        layer: usize,
        batch: &Batch,
        gradient: &Rows,
        out: &mut Rows,
        edit: &mut [HeadEdit],
    ) -> Result<()> {
        let (qkv, isa, geometry) = (&self.saved(), self.isa, &self.geometry);
        let heads = &mut edit[layer * geometry.heads..][..geometry.heads];
        with_cache!(&self.cache, cache => attention::Layer { isa, geometry, cache, layer, batch, qkv, gradient }.run(out, heads));
        Ok(())
    }

    fn store_backward(&mut self, qk_norm: Option<&[Vec<f32>; 2]>, gradient: &mut Rows) -> Result<()> {
        let Geometry { heads, kv_heads, head_dim, norm_eps, .. } = self.geometry;
        let normed = qk_norm.map(|weights| (weights, self.saved()));
        for_each_row(gradient, |row, gradient| {
            let scale = (head_dim as f32).sqrt().recip();
            gradient[..heads * head_dim].iter_mut().for_each(|x| *x *= scale);
            let (sines, cosines) = self.angles.row(row).split_at(self.angles.width / 2);
            for (index, head) in gradient.chunks_mut(head_dim).take(heads + kv_heads).enumerate() {
                math::rotate(head, sines.iter().map(|sin| -sin).zip(cosines.iter().copied()));
                if let Some((weights, inputs)) = &normed {
                    let mut x = inputs.row(row)[index * head_dim..][..head_dim].to_vec();
                    unnorm(&mut x, head, &weights[usize::from(index >= heads)], norm_eps);
                    head.copy_from_slice(&x);
                }
            }
        });
        Ok(())
    }
}

/// Replaces a norm's input by its gradient.
fn unnorm(x: &mut [f32], gradient: &[f32], weight: &[f32], eps: f32) {
    let variance = math::sum_of_squares(x) / x.len() as f32 + eps;
    let weighted = || gradient.iter().zip(weight).map(|(gradient, weight)| gradient * weight);
    let along = weighted().zip(&*x).map(|(g, x)| g * x).sum::<f32>() / (x.len() as f32 * variance);
    let factor = variance.sqrt().recip();
    x.iter_mut().zip(weighted()).for_each(|(x, g)| *x = factor * (g - *x * along));
}

/// Replaces a SwiGLU's inputs by their gradients.
struct Ungate<'a> {
    gates: &'a mut [f32],
    gradient: &'a [f32],
}

impl Kernel for Ungate<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        for (unit, part) in self.gates.as_chunks_mut::<UNIT>().0.iter_mut().zip(self.gradient.chunks(LANES)) {
            let mut gradient = [0.0; LANES];
            gradient[..part.len()].copy_from_slice(part);
            for i in 0..LANES {
                let (gate, up) = (unit[i], unit[LANES + i]);
                let sigmoid = 1.0 / (1.0 + math::exp(simd, -math::larger(-80.0, gate)));
                unit[i] = gradient[i] * up * sigmoid * (1.0 + gate * (1.0 - sigmoid));
                unit[LANES + i] = gradient[i] * gate * sigmoid;
            }
        }
    }
}
