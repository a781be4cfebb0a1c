//! A DeBERTa-v3 sequence classifier, as entailment models are.

use std::collections::BTreeMap;

use game_kernels::{Disentangled, Encode, Encoder, Isa, Precision};
use serde_json::{Map, Value, json};

use crate::checkpoint::Tensor;
use crate::config::Fields;
use crate::decoder::Projection;
use crate::files::read_json;
use crate::{Checkpoint, Error, ModelFiles, Result};

pub trait Classifier: Send {
    /// The classes' names, in the order of their logits.
    fn labels(&self) -> &[String];

    fn vocab_size(&self) -> usize;

    /// The most tokens in a sequence.
    fn max_len(&self) -> usize;

    /// Each sequence's logits. On the CPU, it runs on the rayon pool that it is called from.
    fn classify(&mut self, sequences: &[Vec<u32>]) -> Result<Vec<Vec<f32>>>;
}

/// With no instruction set for the CPU, it runs on the GPU.
pub fn load_classifier(files: &ModelFiles, cpu: Option<Isa>) -> Result<Box<dyn Classifier>> {
    Ok(match cpu {
        Some(isa) => Box::new(Deberta::load(files, Encoder::new(isa, Precision::Bf16))?),
        #[cfg(feature = "cuda")]
        None => Box::new(Deberta::load(files, game_kernels::CudaEncoder::new(&game_kernels::Gpu::open()?)?)?),
        #[cfg(not(feature = "cuda"))]
        None => return Err(game_kernels::Error::Cuda("this build has no CUDA back end".into()).into()),
    })
}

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

struct Layer<E: Encode> {
    qkv: E::Matrix,
    /// The relative embeddings through `qkv`, which no input changes.
    positions: E::Rows,
    attention_output: E::Matrix,
    attention_norm: E::Rows,
    intermediate: E::Matrix,
    output: E::Matrix,
    output_norm: E::Rows,
}

struct Deberta<E: Encode> {
    config: Config,
    ops: E,
    /// Left on disk: they are half of the checkpoint, and a text needs few of them.
    embeddings: Tensor,
    embeddings_norm: E::Rows,
    distances: Vec<usize>,
    layers: Vec<Layer<E>>,
    pooler: E::Matrix,
    classifier: E::Matrix,
    buffers: [E::Rows; 4],
}

impl<E: Encode> Deberta<E> {
    fn load(files: &ModelFiles, mut ops: E) -> Result<Self> {
        let path = files.require("config.json")?;
        let config = Config::parse(&read_json(&path)?).map_err(|problem| Error::file(&path, problem))?;
        let checkpoint = Checkpoint::open(files)?;
        let (hidden, inner) = (config.hidden_size, config.intermediate_size);
        let rows = |ops: &mut E, values: &[f32]| -> Result<_> {
            let mut rows = E::Rows::default();
            ops.write(values, hidden, &mut rows)?;
            Ok(rows)
        };
        let norm = |ops: &mut E, name: &str| {
            let part = |part| checkpoint.vector(&format!("deberta.{name}LayerNorm.{part}"), hidden);
            rows(ops, &[part("weight")?, part("bias")?].concat())
        };
        let linear = |ops: &E, names: &[String], rows, columns| {
            let parts = names.iter().map(|name| (name.clone(), rows)).collect();
            Projection { parts, columns, bias: true, gated: false }
                .pack(&checkpoint, |weights| ops.matrix(weights))
        };

        let mut values = vec![0.0; 2 * config.buckets * hidden];
        checkpoint
            .tensor("deberta.encoder.rel_embeddings.weight", &[2 * config.buckets, hidden])?
            .read(0, &mut values)?;
        let (mut relative, relative_norm) = (rows(&mut ops, &values)?, norm(&mut ops, "encoder.")?);
        ops.layer_norm(&mut relative, &relative_norm, config.eps)?;
        let mut layers = Vec::new();
        for index in 0..config.layers {
            let name = |part: &str| format!("deberta.encoder.layer.{index}.{part}");
            let parts = ["query", "key", "value"].map(|part| name(&format!("attention.self.{part}_proj")));
            let (qkv, mut positions) = (linear(&ops, &parts, hidden, hidden)?, E::Rows::default());
            ops.linear(&relative, &qkv, &mut positions)?;
            layers.push(Layer {
                qkv,
                positions,
                attention_output: linear(&ops, &[name("attention.output.dense")], hidden, hidden)?,
                attention_norm: norm(&mut ops, &format!("encoder.layer.{index}.attention.output."))?,
                intermediate: linear(&ops, &[name("intermediate.dense")], inner, hidden)?,
                output: linear(&ops, &[name("output.dense")], hidden, inner)?,
                output_norm: norm(&mut ops, &format!("encoder.layer.{index}.output."))?,
            });
        }
        Ok(Self {
            embeddings: checkpoint
                .tensor("deberta.embeddings.word_embeddings.weight", &[config.vocab_size, hidden])?,
            embeddings_norm: norm(&mut ops, "embeddings.")?,
            distances: config.distances(),
            layers,
            pooler: linear(&ops, &["pooler.dense".into()], hidden, hidden)?,
            classifier: linear(&ops, &["classifier".into()], config.labels.len(), hidden)?,
            buffers: Default::default(),
            config,
            ops,
        })
    }

    /// The sequences are packed together, with no padding.
    fn logits(&mut self, sequences: &[Vec<u32>]) -> Result<Vec<f32>> {
        let Config { vocab_size, hidden_size, heads, eps, max_len, .. } = self.config;
        let (mut tokens, mut ranges) = (Vec::<u32>::new(), Vec::new());
        for sequence in sequences {
            assert!(
                (1..=max_len).contains(&sequence.len())
                    && sequence.iter().all(|&id| (id as usize) < vocab_size)
            );
            ranges.push(tokens.len()..tokens.len() + sequence.len());
            tokens.extend(sequence);
        }
        let mut embedded = vec![0.0; tokens.len() * hidden_size];
        for (&token, row) in tokens.iter().zip(embedded.chunks_mut(hidden_size)) {
            self.embeddings.read(token as usize * hidden_size, row)?;
        }

        let (ops, [hidden, a, b, firsts]) = (&mut self.ops, &mut self.buffers);
        ops.write(&embedded, hidden_size, hidden)?;
        ops.layer_norm(hidden, &self.embeddings_norm, eps)?;
        for (index, layer) in self.layers.iter().enumerate() {
            ops.linear(hidden, &layer.qkv, a)?;
            // Only a sequence's first row is classified.
            let last = index + 1 == self.layers.len();
            if last {
                ops.select(hidden, &Vec::from_iter(ranges.iter().map(|rows| rows.start)), firsts)?;
            }
            let attention = Disentangled {
                heads,
                qkv: &*a,
                positions: &layer.positions,
                buckets: &self.distances,
                sequences: &ranges,
                queries: if last { 1 } else { max_len },
            };
            ops.attend(&attention, b)?;
            let hidden = if last { &mut *firsts } else { &mut *hidden };
            ops.add_linear(b, &layer.attention_output, hidden)?;
            ops.layer_norm(hidden, &layer.attention_norm, eps)?;
            ops.linear(hidden, &layer.intermediate, a)?;
            ops.gelu(a)?;
            ops.add_linear(a, &layer.output, hidden)?;
            ops.layer_norm(hidden, &layer.output_norm, eps)?;
        }
        ops.linear(firsts, &self.pooler, a)?;
        ops.gelu(a)?;
        ops.linear(a, &self.classifier, b)?;
        Ok(ops.read(b)?)
    }
}

impl<E: Encode> Classifier for Deberta<E> {
    fn labels(&self) -> &[String] {
        &self.config.labels
    }

    fn vocab_size(&self) -> usize {
        self.config.vocab_size
    }

    fn max_len(&self) -> usize {
        self.config.max_len
    }

    fn classify(&mut self, sequences: &[Vec<u32>]) -> Result<Vec<Vec<f32>>> {
        let longest = sequences.iter().map(Vec::len).max().unwrap_or(1);
        let mut logits = Vec::new();
        for batch in sequences.chunks((E::BATCH_ROWS / longest).max(1)) {
            logits.extend(self.logits(batch)?.chunks(self.config.labels.len()).map(Vec::from));
        }
        Ok(logits)
    }
}
