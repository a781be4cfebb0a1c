//! A DeBERTa-v3 sequence classifier, as entailment models are.

use std::collections::BTreeMap;

use game_kernels::{Disentangled, Encoder, Isa, Matrix, Precision, Rows};
use serde_json::{Map, Value, json};

use crate::checkpoint::Tensor;
use crate::config::Fields;
use crate::decoder::Projection;
use crate::files::read_json;
use crate::{Checkpoint, Error, ModelFiles, Result};

type Norm = [Vec<f32>; 2];

struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    layers: usize,
    heads: usize,
    max_len: usize,
    buckets: usize,
    eps: f32,
    labels: Vec<String>,
}

impl Config {
    fn parse(json: &Map<String, Value>) -> Result<Self, String> {
        // What sets v3 apart, each with the value that transformers gives an absent key.
        for (key, default, supported) in [
            ("model_type", json!(null), json!(["deberta-v2"])),
            ("hidden_act", json!("gelu"), json!(["gelu"])),
            ("pooler_hidden_act", json!("gelu"), json!(["gelu"])),
            ("relative_attention", json!(false), json!([true])),
            ("share_att_key", json!(false), json!([true])),
            ("position_biased_input", json!(true), json!([false])),
            ("norm_rel_ebd", json!("none"), json!(["layer_norm"])),
            ("pos_att_type", json!(null), json!([["p2c", "c2p"], ["c2p", "p2c"], "p2c|c2p", "c2p|p2c"])),
            ("max_relative_positions", json!(-1), json!([-1])),
            ("type_vocab_size", json!(0), json!([0])),
            ("conv_kernel_size", json!(0), json!([0])),
        ] {
            let value = json.get(key).unwrap_or(&default);
            if !supported.as_array().is_some_and(|supported| supported.contains(value)) {
                return Err(format!(
                    "{key} is {value}, and a judge must be a DeBERTa-v3 classifier, which has {}",
                    supported[0]
                ));
            }
        }
        let fields = Fields(json);
        let labels: BTreeMap<usize, String> = fields.require("id2label")?;
        let config = Self {
            vocab_size: fields.size("vocab_size", None)?,
            hidden_size: fields.size("hidden_size", None)?,
            intermediate_size: fields.size("intermediate_size", None)?,
            layers: fields.size("num_hidden_layers", None)?,
            heads: fields.size("num_attention_heads", None)?,
            max_len: fields.size("max_position_embeddings", Some(512))?,
            buckets: fields.size("position_buckets", None)?,
            eps: fields.get("layer_norm_eps")?.unwrap_or(1e-7),
            labels: labels.into_values().collect(),
        };
        if !config.hidden_size.is_multiple_of(config.heads) {
            return Err("num_attention_heads must divide hidden_size".into());
        }
        Ok(config)
    }

    /// The embedding of each distance from key to query. Near ones have their own, and far ones share.
    fn distances(&self) -> Vec<usize> {
        let (longest, middle) = ((self.max_len - 1) as i32, (self.buckets / 2) as f32);
        let row = |distance: f32| {
            let far = ((distance.abs() / middle).ln() / (longest as f32 / middle).ln() * (middle - 1.0))
                .ceil()
                + middle;
            let bucket = if distance.abs() <= middle { distance } else { far.copysign(distance) };
            ((bucket + self.buckets as f32) as usize).min(2 * self.buckets - 1)
        };
        (-longest..=longest).map(|distance| row(distance as f32)).collect()
    }
}

struct Layer {
    qkv: Matrix,
    /// The relative embeddings through `qkv`, which no input changes.
    positions: Rows,
    attention_output: Matrix,
    attention_norm: Norm,
    intermediate: Matrix,
    output: Matrix,
    output_norm: Norm,
}

/// It runs on the rayon pool that it is called from.
pub struct Deberta {
    config: Config,
    ops: Encoder,
    /// Left on disk: they are half of the checkpoint, and a text needs few of them.
    embeddings: Tensor,
    embeddings_norm: Norm,
    distances: Vec<usize>,
    layers: Vec<Layer>,
    pooler: Matrix,
    classifier: Matrix,
}

impl Deberta {
    pub fn load(files: &ModelFiles, isa: Isa, precision: Precision) -> Result<Self> {
        let path = files.require("config.json")?;
        let config = Config::parse(&read_json(&path)?).map_err(|problem| Error::file(&path, problem))?;
        let (checkpoint, mut ops) = (Checkpoint::open(files)?, Encoder::new(isa, precision));
        let (hidden, inner) = (config.hidden_size, config.intermediate_size);
        let norm = |name: &str| -> Result<Norm> {
            let part = |part| checkpoint.vector(&format!("deberta.{name}LayerNorm.{part}"), hidden);
            Ok([part("weight")?, part("bias")?])
        };
        let linear = |ops: &Encoder, names: &[String], rows, columns| {
            let parts = names.iter().map(|name| (name.clone(), rows)).collect();
            Projection { parts, columns, bias: true, gated: false }
                .pack(&checkpoint, |weights| ops.matrix(weights))
        };

        let mut relative = Rows::default();
        checkpoint
            .tensor("deberta.encoder.rel_embeddings.weight", &[2 * config.buckets, hidden])?
            .read(0, relative.reshape(2 * config.buckets, hidden))?;
        ops.layer_norm(&mut relative, &norm("encoder.")?, config.eps);
        let mut layers = Vec::new();
        for index in 0..config.layers {
            let name = |part: &str| format!("deberta.encoder.layer.{index}.{part}");
            let parts = ["query", "key", "value"].map(|part| name(&format!("attention.self.{part}_proj")));
            let (qkv, mut positions) = (linear(&ops, &parts, hidden, hidden)?, Rows::default());
            ops.linear(&relative, &qkv, &mut positions);
            layers.push(Layer {
                qkv,
                positions,
                attention_output: linear(&ops, &[name("attention.output.dense")], hidden, hidden)?,
                attention_norm: norm(&format!("encoder.layer.{index}.attention.output."))?,
                intermediate: linear(&ops, &[name("intermediate.dense")], inner, hidden)?,
                output: linear(&ops, &[name("output.dense")], hidden, inner)?,
                output_norm: norm(&format!("encoder.layer.{index}.output."))?,
            });
        }
        Ok(Self {
            embeddings: checkpoint
                .tensor("deberta.embeddings.word_embeddings.weight", &[config.vocab_size, hidden])?,
            embeddings_norm: norm("embeddings.")?,
            distances: config.distances(),
            layers,
            pooler: linear(&ops, &["pooler.dense".into()], hidden, hidden)?,
            classifier: linear(&ops, &["classifier".into()], config.labels.len(), hidden)?,
            config,
            ops,
        })
    }

    /// The classes' names, in the order of their logits.
    pub fn labels(&self) -> &[String] {
        &self.config.labels
    }

    pub fn vocab_size(&self) -> usize {
        self.config.vocab_size
    }

    /// The most tokens in a sequence.
    pub fn max_len(&self) -> usize {
        self.config.max_len
    }

    /// Each sequence's logits. They are packed together, with no padding.
    pub fn classify(&mut self, sequences: &[&[u32]]) -> Result<Vec<Vec<f32>>> {
        let Config { vocab_size, hidden_size, heads, eps, max_len, .. } = self.config;
        let [mut hidden, mut a, mut b]: [Rows; 3] = Default::default();
        let (mut tokens, mut ranges) = (Vec::<u32>::new(), Vec::new());
        for &sequence in sequences {
            assert!(
                (1..=max_len).contains(&sequence.len())
                    && sequence.iter().all(|&id| (id as usize) < vocab_size)
            );
            ranges.push(tokens.len()..tokens.len() + sequence.len());
            tokens.extend(sequence);
        }
        for (&token, row) in
            tokens.iter().zip(hidden.reshape(tokens.len(), hidden_size).chunks_mut(hidden_size))
        {
            self.embeddings.read(token as usize * hidden_size, row)?;
        }

        let ops = &mut self.ops;
        ops.layer_norm(&mut hidden, &self.embeddings_norm, eps);
        for (index, layer) in self.layers.iter().enumerate() {
            ops.linear(&hidden, &layer.qkv, &mut a);
            // Only a sequence's first row is classified.
            let last = index + 1 == self.layers.len();
            if last {
                let firsts: Vec<_> = ranges.iter().flat_map(|rows| hidden.row(rows.start)).copied().collect();
                hidden.reshape(ranges.len(), hidden_size).copy_from_slice(&firsts);
            }
            let attention = Disentangled {
                heads,
                qkv: &a,
                positions: &layer.positions,
                buckets: &self.distances,
                sequences: &ranges,
                queries: if last { 1 } else { max_len },
            };
            ops.attend(&attention, &mut b);
            ops.add_linear(&b, &layer.attention_output, &mut hidden);
            ops.layer_norm(&mut hidden, &layer.attention_norm, eps);
            ops.linear(&hidden, &layer.intermediate, &mut a);
            ops.gelu(&mut a);
            ops.add_linear(&a, &layer.output, &mut hidden);
            ops.layer_norm(&mut hidden, &layer.output_norm, eps);
        }
        ops.linear(&hidden, &self.pooler, &mut a);
        ops.gelu(&mut a);
        ops.linear(&a, &self.classifier, &mut b);
        Ok((0..ranges.len()).map(|row| b.row(row).to_vec()).collect())
    }
}
