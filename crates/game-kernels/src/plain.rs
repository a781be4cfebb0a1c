//! Every operation in plain candle, in f32: slow, and the oracle for the tuned back ends.

use std::collections::HashMap;

use candle_core::{D, Device, Tensor};
use game_core::{HeadEdit, HeadStats};

use crate::{BLOCK_SIZE, Batch, BlockId, Geometry, Isa, Ops, Pick, Picked, Result, Segment, Weights};

const HIDDEN: f64 = -1e30;

pub struct Plain {
    geometry: Geometry,
    /// A key and a value, each `[kv_heads, head_dim]`, by (layer, block, offset).
    cache: HashMap<(usize, BlockId, usize), [Tensor; 2]>,
    stats: Vec<Vec<HeadStats>>,
    masses: Vec<f32>,
    hidden: Vec<Vec<f32>>,
}

pub struct Matrix {
    weight: Tensor,
    bias: Option<Tensor>,
    gated: bool,
}

fn filled(rows: &Option<Tensor>) -> &Tensor {
    rows.as_ref().expect("the decoder writes a buffer before it reads it")
}

fn tensor(values: impl Iterator<Item = f32>) -> Result<Tensor> {
    Ok(Tensor::from_iter(values, &Device::Cpu)?)
}

fn slot(layer: usize, segment: &Segment, position: usize) -> (usize, BlockId, usize) {
    (layer, segment.blocks[position / BLOCK_SIZE], position % BLOCK_SIZE)
}

impl Matrix {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let mut y = x.matmul(&self.weight.t()?)?;
        if let Some(bias) = &self.bias {
            y = y.broadcast_add(bias)?;
        }
        if self.gated {
            let halves = y.chunk(2, 1)?;
            y = (halves[0].silu()? * &halves[1])?;
        }
        Ok(y)
    }
}

impl Plain {
    pub fn new(geometry: Geometry) -> Self {
        Self { geometry, cache: HashMap::new(), stats: Vec::new(), masses: Vec::new(), hidden: Vec::new() }
    }

    fn norm(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        Ok(candle_nn::ops::rms_norm_slow(x, weight, self.geometry.norm_eps)?)
    }

    /// `x` is `[heads, head_dim]`.
    fn rotate(&self, x: &Tensor, position: usize, long: bool) -> Result<Tensor> {
        let angles = || self.geometry.rope.at(position, long);
        let (sin, cos) = (tensor(angles().map(|a| a.0))?, tensor(angles().map(|a| a.1))?);
        let half = sin.dim(0)?;
        let (low, high) = (x.narrow(1, 0, half)?, x.narrow(1, half, half)?);
        let mut parts = vec![
            (low.broadcast_mul(&cos)? - high.broadcast_mul(&sin)?)?,
            (high.broadcast_mul(&cos)? + low.broadcast_mul(&sin)?)?,
        ];
        if x.dim(1)? > 2 * half {
            parts.push(x.narrow(1, 2 * half, x.dim(1)? - 2 * half)?);
        }
        Ok(Tensor::cat(&parts, 1)?)
    }

    /// One row's attention. `query` is `[heads, head_dim]`.
    fn attend_row(&mut self, layer: usize, batch: &Batch, row: usize, query: &Tensor) -> Result<Tensor> {
        let Geometry { heads, kv_heads, head_dim, .. } = self.geometry;
        let (segment, position) = batch.place(row);
        let visible = self.geometry.first_visible(layer, position)..position + 1;
        let cached = |part: usize| {
            let rows: Vec<_> =
                visible.clone().map(|key| &self.cache[&slot(layer, segment, key)][part]).collect();
            Tensor::stack(&rows, 1)?.contiguous()
        };
        let (keys, values) = (cached(0)?, cached(1)?);
        let grouped = query.reshape((kv_heads, (), head_dim))?;
        let mut scores = (grouped.matmul(&keys.t()?)?.reshape((heads, ()))? / (head_dim as f64).sqrt())?;

        let mask = |is: &dyn Fn(usize) -> bool| tensor(visible.clone().map(|key| f32::from(is(key))));
        let sink = mask(&|key| key == 0 && key < segment.context_len)?;
        let context = mask(&|key| key > 0 && key < segment.context_len)?;
        let generated = mask(&|key| key >= segment.context_len)?;

        if let Some(edit) = &batch.rows()[row].edit {
            let column = |of: fn(&HeadEdit) -> f32| -> Result<Tensor> {
                Ok(tensor(edit[layer * heads..][..heads].iter().map(of))?.unsqueeze(1)?)
            };
            let top = scores.broadcast_add(&context.affine(-HIDDEN, HIDDEN)?)?.max_keepdim(1)?;
            let distance = scores.broadcast_sub(&top)?.broadcast_mul(&context)?;
            scores = (scores + distance.broadcast_mul(&(column(|e| e.sharpen)?.exp()? - 1.0)?)?)?;
            let inverse_position = tensor(visible.clone().map(|key| 1.0 / (key + 1) as f32))?;
            for (bias, keys) in [
                (column(|e| e.flat)?, &context),
                (column(|e| e.sink)?, &sink),
                (column(|e| e.decay)?, &inverse_position),
            ] {
                scores = (scores + bias.broadcast_mul(keys)?)?;
            }
        }
        let weights = candle_nn::ops::softmax(&scores, D::Minus1)?;

        if batch.rows()[row].stats {
            let mass = |keys: &Tensor| weights.broadcast_mul(keys)?.sum(1)?.to_vec1::<f32>();
            let (on_sink, on_context, on_generated) = (mass(&sink)?, mass(&context)?, mass(&generated)?);
            let peak = weights.broadcast_mul(&context)?.max(1)?.to_vec1::<f32>()?;
            let generated_keys = generated.sum_all()?.to_scalar::<f32>()?;
            let context_keys = visible.len() as f32 - generated_keys;
            self.stats[row].extend((0..heads).map(|head| {
                let c = (on_sink[head] + on_context[head]) / context_keys.max(1.0);
                let g = on_generated[head] / generated_keys.max(1.0);
                HeadStats {
                    sink: on_sink[head],
                    context: on_context[head],
                    peak: peak[head],
                    lookback: c / (c + g),
                }
            }));
        }
        for head in 0..heads {
            let Some((probe, place)) = batch.probe(row, layer * heads + head) else { continue };
            for (mass, span) in self.masses[place].iter_mut().zip(probe.spans()) {
                *mass = (weights.get(head)? * mask(&|key| span.contains(&key))?)?.sum_all()?.to_scalar()?;
            }
        }
        Ok(weights.reshape((kv_heads, (), visible.len()))?.matmul(&values)?.flatten_all()?)
    }
}

impl Ops for Plain {
    type Matrix = Matrix;
    type Vector = Tensor;
    type Rows = Option<Tensor>;

    fn matrix(&self, weights: &Weights) -> Result<Matrix> {
        let mut values = vec![0.0; weights.rows * weights.columns];
        (weights.read)(0, &mut values)?;
        Ok(Matrix {
            weight: Tensor::from_vec(values, (weights.rows, weights.columns), &Device::Cpu)?,
            bias: weights.bias.clone().map(|bias| self.vector(bias)).transpose()?,
            gated: weights.gated,
        })
    }

    fn vector(&self, values: Vec<f32>) -> Result<Tensor> {
        tensor(values.into_iter())
    }

    fn begin(&mut self, batch: &Batch) -> Result<()> {
        for &(from, to) in &batch.copies {
            let source = self.cache.iter().filter(|((_, block, _), _)| *block == from);
            let copy: Vec<_> =
                source.map(|(&(layer, _, offset), row)| ((layer, to, offset), row.clone())).collect();
            self.cache.extend(copy);
        }
        self.stats = vec![Vec::new(); batch.rows().len()];
        self.masses = vec![0.0; batch.masses_len()];
        Ok(())
    }

    fn embed(&mut self, table: &Matrix, batch: &Batch, out: &mut Self::Rows) -> Result<()> {
        let tokens = Tensor::from_iter(batch.rows().iter().map(|row| row.token), &Device::Cpu)?;
        *out = Some(table.weight.index_select(&tokens, 0)?);
        Ok(())
    }

    fn rms_norm(&mut self, x: &Self::Rows, weight: &Tensor, out: &mut Self::Rows) -> Result<()> {
        *out = Some(self.norm(filled(x), weight)?);
        Ok(())
    }

    fn linear(&mut self, x: &Self::Rows, matrix: &Matrix, out: &mut Self::Rows) -> Result<()> {
        *out = Some(matrix.forward(filled(x))?);
        Ok(())
    }

    fn add_linear(&mut self, x: &Self::Rows, matrix: &Matrix, residual: &mut Self::Rows) -> Result<()> {
        *residual = Some((filled(residual) + matrix.forward(filled(x))?)?);
        Ok(())
    }

    /// Leaves only the queries in `qkv`, as `[rows, heads, head_dim]`.
    fn store(
        &mut self,
        layer: usize,
        batch: &Batch,
        qk_norm: Option<&[Tensor; 2]>,
        qkv: &mut Self::Rows,
    ) -> Result<()> {
        let Geometry { heads, kv_heads, head_dim, .. } = self.geometry;
        let mut queries = Vec::new();
        for row in 0..batch.rows().len() {
            let all = filled(qkv).get(row)?.reshape(((), head_dim))?;
            let (mut query, mut key) = (all.narrow(0, 0, heads)?, all.narrow(0, heads, kv_heads)?);
            if let Some([query_norm, key_norm]) = qk_norm {
                (query, key) = (self.norm(&query, query_norm)?, self.norm(&key, key_norm)?);
            }
            let (segment, position) = batch.place(row);
            queries.push(self.rotate(&query, position, segment.long_rope)?);
            let entry =
                [self.rotate(&key, position, segment.long_rope)?, all.narrow(0, heads + kv_heads, kv_heads)?];
            self.cache.insert(slot(layer, segment, position), entry);
        }
        *qkv = Some(Tensor::stack(&queries, 0)?);
        Ok(())
    }

    fn attend(
        &mut self,
        layer: usize,
        batch: &Batch,
        queries: &[usize],
        qkv: &Self::Rows,
        out: &mut Self::Rows,
    ) -> Result<()> {
        let rows = queries.iter().map(|&row| self.attend_row(layer, batch, row, &filled(qkv).get(row)?));
        *out = Some(Tensor::stack(&rows.collect::<Result<Vec<_>>>()?, 0)?);
        Ok(())
    }

    fn watch(&mut self, _: &Batch, x: &Self::Rows) -> Result<()> {
        self.hidden = filled(x).to_vec2()?;
        Ok(())
    }

    fn select(&mut self, x: &Self::Rows, rows: &[usize], out: &mut Self::Rows) -> Result<()> {
        let rows = Tensor::from_iter(rows.iter().map(|&row| row as u32), &Device::Cpu)?;
        *out = Some(filled(x).index_select(&rows, 0)?);
        Ok(())
    }

    fn pick(&mut self, logits: &Self::Rows, picks: &[&Pick]) -> Result<Vec<Picked>> {
        let rows = filled(logits).to_vec2::<f32>()?;
        Ok(rows
            .iter()
            .zip(picks)
            .map(|(logits, pick)| crate::cpu::pick(Isa::PORTABLE, logits, pick))
            .collect())
    }

    fn stats(&self, row: usize) -> &[HeadStats] {
        &self.stats[row]
    }

    fn masses(&self) -> &[f32] {
        &self.masses
    }

    fn hidden(&self, row: usize) -> &[f32] {
        &self.hidden[row]
    }
}
