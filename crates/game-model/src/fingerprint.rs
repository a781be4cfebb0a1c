//! Stored profiles hold these hashes, so what goes into them must never change.

use game_core::{Fingerprint, ModelId};
use half::bf16;
use sha2::{Digest, Sha256};

use crate::{Checkpoint, Config, Result};

const SAMPLE: usize = 1024;

fn hash(bytes: &[u8]) -> String {
    Sha256::digest(bytes)[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Hashes meanings, not files, so that a model which was saved again or sharded anew is still itself.
pub fn identify(
    name: &str,
    config: &Config,
    chat_template: Option<&str>,
    checkpoint: Option<&Checkpoint>,
) -> Result<ModelId> {
    let Config { model_type, vocab_size, hidden_size, intermediate_size, rope_theta, geometry, .. } = config;
    let (layers, heads) = (geometry.layers(), geometry.heads);
    let mut values = format!(
        "{model_type} {vocab_size} {hidden_size} {intermediate_size} {layers} {heads} {} {} {rope_theta} {}",
        geometry.kv_heads, geometry.head_dim, geometry.norm_eps
    );
    values.extend(geometry.windows.iter().map(|window| format!(" {}", window.unwrap_or(0))));
    // Three digits show any scaling, and hide the last bit of `powf`, which differs between systems.
    let slowest = geometry.rope.frequencies.last().copied().unwrap_or_default();
    values += &format!(" {slowest:.2e}");

    let fingerprint = Fingerprint {
        config: hash(values.as_bytes()),
        chat_template: chat_template
            .map(|template| hash(template.replace("\r\n", "\n").trim_end().as_bytes())),
        weights: checkpoint.map(|checkpoint| sample_weights(config, checkpoint)).transpose()?,
    };
    Ok(ModelId { name: name.to_owned(), layers, heads, hidden_size: Some(*hidden_size), fingerprint })
}

/// The start of every projection, since a merged adapter may change only some of them.
fn sample_weights(config: &Config, checkpoint: &Checkpoint) -> Result<String> {
    let mut bytes = Vec::new();
    for layer in 0..config.geometry.layers() {
        for projection in crate::decoder::projections(config, layer) {
            for (name, rows) in &projection.parts {
                let mut values = vec![0.0; SAMPLE.min(rows * projection.columns)];
                checkpoint
                    .tensor(&format!("{name}.weight"), &[*rows, projection.columns])?
                    .read(0, &mut values)?;
                bytes.extend(values.into_iter().flat_map(|x| bf16::from_f32(x).to_le_bytes()));
            }
        }
    }
    Ok(hash(&bytes))
}
