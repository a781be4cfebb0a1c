//! Tensors in safetensors files, read a few rows at a time.

use std::collections::{BTreeSet, HashMap};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use half::{bf16, f16};
use positioned_io::{RandomAccessFile, ReadAt};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::{Error, ModelFiles, Result};

const INDEX: &str = "model.safetensors.index.json";
/// The safetensors format's own limit.
const MAX_HEADER: u64 = 100_000_000;

struct Shard {
    path: PathBuf,
    file: RandomAccessFile,
    data_start: u64,
}

#[derive(Clone)]
struct Stored {
    shard: Arc<Shard>,
    info: TensorInfo,
}

pub struct Checkpoint {
    model: String,
    /// `None` stands for random weights of any name and shape.
    tensors: Option<HashMap<String, Stored>>,
}

/// A tensor whose shape has been checked.
pub(crate) struct Tensor {
    name: String,
    stored: Option<Stored>,
    shape: Vec<usize>,
}

impl Checkpoint {
    /// Opens the single file, or else the shards that the index names. `None` if there is neither.
    pub fn find(files: &ModelFiles) -> Result<Option<Self>> {
        #[derive(serde::Deserialize)]
        struct Index {
            weight_map: HashMap<String, String>,
        }

        let mut tensors = HashMap::new();
        if let Some(path) = files.find("model.safetensors")? {
            tensors.extend(read_header(&path)?);
        } else if let Some(Index { weight_map }) = files.json(INDEX)? {
            for shard in weight_map.values().collect::<BTreeSet<_>>() {
                if !Path::new(shard).components().all(|part| matches!(part, Component::Normal(_))) {
                    return Err(Error::file(
                        &files.require(INDEX)?,
                        format!("the shard {shard:?} lies outside the model's folder"),
                    ));
                }
                let stored = read_header(&files.require(shard)?)?;
                tensors.extend(stored.into_iter().filter(|(name, _)| weight_map.get(name) == Some(shard)));
            }
        } else {
            return Ok(None);
        }
        Ok(Some(Self { model: files.name().to_owned(), tensors: Some(tensors) }))
    }

    pub fn open(files: &ModelFiles) -> Result<Self> {
        Self::find(files)?.ok_or_else(|| files.missing(&format!("model.safetensors or {INDEX}")))
    }

    /// Made-up weights, for timing a shape whose files are not at hand.
    pub fn random() -> Self {
        Self { model: String::new(), tensors: None }
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.tensors.as_ref().is_some_and(|tensors| tensors.contains_key(name))
    }

    pub(crate) fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let mut tensor = Tensor { name: name.to_owned(), stored: None, shape: shape.to_vec() };
        let Some(tensors) = &self.tensors else { return Ok(tensor) };
        let stored = tensors.get(name).ok_or_else(|| Error::Model {
            model: self.model.clone(),
            problem: format!("its safetensors files have no tensor {name}"),
        })?;
        let TensorInfo { dtype, shape: found, .. } = &stored.info;
        if !matches!(dtype, Dtype::BF16 | Dtype::F16 | Dtype::F32) {
            return Err(Error::file(
                &stored.shard.path,
                format!("{name} is {dtype}; only BF16, F16 and F32 are supported"),
            ));
        }
        if found != shape {
            return Err(Error::file(
                &stored.shard.path,
                format!("{name} has shape {found:?}, but config.json implies {shape:?}"),
            ));
        }
        tensor.stored = Some(stored.clone());
        Ok(tensor)
    }

    pub(crate) fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        let mut values = vec![0.0; len];
        self.tensor(name, &[len])?.read(0, &mut values)?;
        Ok(values)
    }
}

fn read_header(path: &Path) -> Result<Vec<(String, Stored)>> {
    let damaged =
        |problem: &dyn std::fmt::Display| Error::file(path, format!("it is cut off or damaged: {problem}"));
    let size = path.metadata().map_err(|error| Error::file(path, error))?.len();
    let file = RandomAccessFile::open(path).map_err(|error| Error::file(path, error))?;
    let mut length = [0; 8];
    file.read_exact_at(0, &mut length).map_err(|error| damaged(&error))?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER.min(size) {
        return Err(damaged(&"it does not start with a safetensors header"));
    }
    let mut header = vec![0; length as usize];
    file.read_exact_at(8, &mut header).map_err(|error| damaged(&error))?;
    let metadata: Metadata = serde_json::from_slice(&header).map_err(|error| damaged(&error))?;
    let expected = (8 + length).saturating_add(metadata.data_len() as u64);
    if size != expected {
        return Err(damaged(&format!("it has {size} bytes, and its header describes {expected}")));
    }
    let shard = Arc::new(Shard { path: path.to_owned(), file, data_start: 8 + length });
    Ok(metadata
        .tensors()
        .into_iter()
        .map(|(name, info)| (name, Stored { shard: shard.clone(), info: info.clone() }))
        .collect())
}

impl Tensor {
    /// Fills `out` with the elements from `start` on.
    pub fn read(&self, start: usize, out: &mut [f32]) -> Result<()> {
        let Some(Stored { shard, info }) = &self.stored else {
            self.make_up(start, out);
            return Ok(());
        };
        let width = info.dtype.bitsize() / 8;
        let mut bytes = vec![0; out.len() * width];
        let offset = shard.data_start + (info.data_offsets.0 + start * width) as u64;
        shard.file.read_exact_at(offset, &mut bytes).map_err(|error| Error::file(&shard.path, error))?;
        match info.dtype {
            // bf16 is the high half of an f32. `half`'s conversion also tidies NaNs, which is several times slower.
            Dtype::BF16 => {
                decode(&bytes, out, |b| f32::from_bits(u32::from(bf16::from_le_bytes(b).to_bits()) << 16))
            }
            Dtype::F16 => decode(&bytes, out, |b| f16::from_le_bytes(b).to_f32()),
            _ => decode(&bytes, out, f32::from_le_bytes),
        }
        // No early exit, so that it vectorizes.
        if !out.iter().fold(true, |finite, x| finite & x.is_finite()) {
            return Err(Error::file(&shard.path, format!("{} holds a NaN or an infinity", self.name)));
        }
        Ok(())
    }

    fn make_up(&self, start: usize, out: &mut [f32]) {
        if self.name.ends_with("norm.weight") {
            return out.fill(1.0);
        }
        let seed = self
            .name
            .bytes()
            .fold(start as u64, |seed, byte| seed.wrapping_mul(257).wrapping_add(byte.into()));
        let (mut rng, bound) =
            (SmallRng::seed_from_u64(seed), (self.shape[self.shape.len() - 1] as f32).sqrt().recip());
        out.fill_with(|| (2.0 * rng.random::<f32>() - 1.0) * bound);
    }
}

fn decode<const N: usize>(bytes: &[u8], out: &mut [f32], value: impl Fn([u8; N]) -> f32) {
    out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, &bytes)| *out = value(bytes));
}
