//! The decoder, written once over [`Ops`]. Families differ only by [`Config`].

mod backward;

use game_core::{HeadEdit, HeadStats};
use game_kernels::{Batch, Geometry, Ops, Picked, Pull, Weights};

use crate::{Checkpoint, Config, Result};

pub type Objective<'a> = Box<dyn FnOnce(Vec<Picked>) -> Vec<Pull> + 'a>;

/// A model, as the engine sees it.
pub trait Model: Send {
    /// Runs a batch, and returns what was picked for each row that has a [`Pick`](game_kernels::Pick).
    fn step(&mut self, batch: &Batch) -> Result<Vec<Option<Picked>>>;

    /// The last step's statistics, layer-major, for a row that asked for them.
    fn stats(&self, row: usize) -> &[HeadStats];

    /// The last step's attention mass on each probed span. [`Batch::masses`] finds a row's.
    fn masses(&self) -> &[f32];

    /// A row's hidden state, two thirds of the way through the layers.
    fn hidden(&self, row: usize) -> &[f32];

    /// Runs a batch whose every row has a pick, asks `objective` what to pull each towards, and
    /// returns the gradient of the rows' edit. `None` if the back end has no backward pass.
    fn gradient(&mut self, batch: &Batch, objective: Objective) -> Result<Option<Vec<HeadEdit>>>;
}

/// A linear layer, made by stacking the checkpoint's `parts`, each a name and its rows.
pub(crate) struct Projection {
    pub parts: Vec<(String, usize)>,
    pub columns: usize,
    pub bias: bool,
    pub gated: bool,
}

/// A layer's `qkv_proj`, `o_proj`, `gate_up_proj` and `down_proj`.
pub(crate) fn projections(config: &Config, layer: usize) -> [Projection; 4] {
    let Geometry { heads, kv_heads, head_dim, .. } = config.geometry;
    let (hidden, inner, q, kv) =
        (config.hidden_size, config.intermediate_size, heads * head_dim, kv_heads * head_dim);
    let (qkv, gate_up): (&[_], &[_]) = if config.fused_projections {
        (&[("self_attn.qkv", q + 2 * kv)], &[("mlp.gate_up", 2 * inner)])
    } else {
        (
            &[("self_attn.q", q), ("self_attn.k", kv), ("self_attn.v", kv)],
            &[("mlp.gate", inner), ("mlp.up", inner)],
        )
    };
    let projection = |parts: &[(&str, usize)], columns, bias| {
        let parts = parts.iter().map(|(name, rows)| (format!("model.layers.{layer}.{name}_proj"), *rows));
        Projection { parts: parts.collect(), columns, bias, gated: false }
    };
    [
        projection(qkv, hidden, config.qkv_bias),
        projection(&[("self_attn.o", hidden)], q, config.output_bias),
        Projection { gated: true, ..projection(gate_up, hidden, config.mlp_bias) },
        projection(&[("mlp.down", hidden)], inner, config.mlp_bias),
    ]
}

impl Projection {
    fn load<O: Ops>(&self, ops: &O, checkpoint: &Checkpoint) -> Result<O::Matrix> {
        self.pack(checkpoint, |weights| ops.matrix(weights))
    }

    pub fn pack<M>(
        &self,
        checkpoint: &Checkpoint,
        pack: impl Fn(&Weights) -> game_kernels::Result<M>,
    ) -> Result<M> {
        let (mut tensors, mut bias, mut rows) = (Vec::new(), Vec::new(), 0);
        for (name, len) in &self.parts {
            tensors.push((
                checkpoint.tensor(&format!("{name}.weight"), &[*len, self.columns])?,
                rows * self.columns..(rows + len) * self.columns,
            ));
            if self.bias {
                bias.extend(checkpoint.vector(&format!("{name}.bias"), *len)?);
            }
            rows += len;
        }
        let read = |first_row: usize, out: &mut [f32]| {
            let wanted = first_row * self.columns..first_row * self.columns + out.len();
            for (tensor, held) in &tensors {
                let (start, end) = (wanted.start.max(held.start), wanted.end.min(held.end));
                if start < end {
                    let out = &mut out[start - wanted.start..end - wanted.start];
                    tensor
                        .read(start - held.start, out)
                        .map_err(|error| game_kernels::Error::Read(error.to_string()))?;
                }
            }
            Ok(())
        };
        Ok(pack(&Weights {
            rows,
            columns: self.columns,
            bias: self.bias.then_some(bias),
            gated: self.gated,
            read: &read,
        })?)
    }
}

struct Layer<O: Ops> {
    input_layernorm: O::Vector,
    qkv_proj: O::Matrix,
    qk_norm: Option<[O::Vector; 2]>,
    o_proj: O::Matrix,
    post_attention_layernorm: O::Vector,
    gate_up_proj: O::Matrix,
    down_proj: O::Matrix,
}

impl<O: Ops> Layer<O> {
    fn load(ops: &O, config: &Config, checkpoint: &Checkpoint, index: usize) -> Result<Self> {
        let norm = |name: &str, len| -> Result<_> {
            Ok(ops.vector(checkpoint.vector(&format!("model.layers.{index}.{name}.weight"), len)?)?)
        };
        let head_norm = |name| norm(name, config.geometry.head_dim);
        let [qkv, o, gate_up, down] = projections(config, index);
        Ok(Self {
            input_layernorm: norm("input_layernorm", config.hidden_size)?,
            qkv_proj: qkv.load(ops, checkpoint)?,
            qk_norm: if config.qk_norm {
                Some([head_norm("self_attn.q_norm")?, head_norm("self_attn.k_norm")?])
            } else {
                None
            },
            o_proj: o.load(ops, checkpoint)?,
            post_attention_layernorm: norm("post_attention_layernorm", config.hidden_size)?,
            gate_up_proj: gate_up.load(ops, checkpoint)?,
            down_proj: down.load(ops, checkpoint)?,
        })
    }
}

pub struct Decoder<O: Ops> {
    ops: O,
    heads: usize,
    hidden_size: usize,
    embed_tokens: O::Matrix,
    layers: Vec<Layer<O>>,
    norm: O::Vector,
    /// `None` where it is tied to `embed_tokens`.
    lm_head: Option<O::Matrix>,
    /// The residual stream, and two buffers that each operation reads from and writes to in turn.
    buffers: [O::Rows; 3],
}

impl<O: Ops> Decoder<O> {
    pub fn load(ops: O, config: &Config, checkpoint: &Checkpoint) -> Result<Self> {
        let table = |name: &str| {
            let parts = vec![(name.to_owned(), config.vocab_size)];
            Projection { parts, columns: config.hidden_size, bias: false, gated: false }
                .load(&ops, checkpoint)
        };
        // As in transformers, a stored head is used even where the config ties it.
        let untied = !config.tied_embeddings || checkpoint.has("lm_head.weight");
        Ok(Self {
            lm_head: untied.then(|| table("lm_head")).transpose()?,
            embed_tokens: table("model.embed_tokens")?,
            layers: (0..config.geometry.layers())
                .map(|index| Layer::load(&ops, config, checkpoint, index))
                .collect::<Result<_>>()?,
            norm: ops.vector(checkpoint.vector("model.norm.weight", config.hidden_size)?)?,
            buffers: Default::default(),
            heads: config.geometry.heads,
            hidden_size: config.hidden_size,
            ops,
        })
    }
}

impl<O: Ops> Model for Decoder<O> {
    fn step(&mut self, batch: &Batch) -> Result<Vec<Option<Picked>>> {
        let Self { ops, buffers: [hidden, a, b], .. } = self;
        let rows = batch.rows();
        let mut picked = vec![None; rows.len()];
        let all: Vec<_> = (0..rows.len()).collect();
        let wanted: Vec<_> =
            (0..rows.len()).filter(|&row| rows[row].stats || rows[row].pick.is_some()).collect();

        ops.begin(batch)?;
        ops.embed(&self.embed_tokens, batch, hidden)?;
        for (index, layer) in self.layers.iter().enumerate() {
            // Profiles hold weights for this very layer's states.
            if index == self.layers.len() * 2 / 3 {
                ops.watch(batch, hidden)?;
            }
            ops.rms_norm(hidden, &layer.input_layernorm, a)?;
            ops.linear(a, &layer.qkv_proj, b)?;
            ops.store(index, batch, layer.qk_norm.as_ref(), b)?;
            // Once the last layer's keys are cached, only rows with an output have work left.
            let mut queries = &all;
            if index + 1 == self.layers.len() {
                if wanted.is_empty() {
                    return Ok(picked);
                }
                queries = &wanted;
                ops.select(hidden, queries, a)?;
                std::mem::swap(hidden, a);
            }
            ops.attend(index, batch, queries, b, a)?;
            ops.add_linear(a, &layer.o_proj, hidden)?;
            ops.rms_norm(hidden, &layer.post_attention_layernorm, a)?;
            ops.linear(a, &layer.gate_up_proj, b)?;
            ops.add_linear(b, &layer.down_proj, hidden)?;
        }

        let picks: Vec<_> =
            wanted.iter().enumerate().filter_map(|(at, &row)| Some((at, rows[row].pick.as_ref()?))).collect();
        for picks in picks.chunks(O::LOGIT_ROWS) {
            let (places, picks): (Vec<_>, Vec<_>) = picks.iter().copied().unzip();
            ops.select(hidden, &places, a)?;
            ops.rms_norm(a, &self.norm, b)?;
            ops.linear(b, self.lm_head.as_ref().unwrap_or(&self.embed_tokens), a)?;
            for (at, choice) in places.into_iter().zip(ops.pick(a, &picks)?) {
                picked[wanted[at]] = Some(choice);
            }
        }
        Ok(picked)
    }

    fn stats(&self, row: usize) -> &[HeadStats] {
        self.ops.stats(row)
    }

    fn masses(&self) -> &[f32] {
        self.ops.masses()
    }

    fn hidden(&self, row: usize) -> &[f32] {
        self.ops.hidden(row)
    }

    fn gradient(&mut self, batch: &Batch, objective: Objective) -> Result<Option<Vec<HeadEdit>>> {
        assert!(batch.rows().iter().all(|row| row.pick.is_some()));
        let Some(ops) = self.ops.backward() else { return Ok(None) };
        ops.record(true);
        let picked = self.step(batch);
        let gradient = picked
            .and_then(|picked| self.backward(batch, &objective(picked.into_iter().flatten().collect())));
        self.ops.backward().into_iter().for_each(|ops| ops.record(false));
        gradient.map(Some)
    }
}
