//! What a profile was calibrated on.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// Each is the least and the most that calibration saw.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Coverage {
    pub prompt_tokens: [usize; 2],
    pub temperature: [f32; 2],
    pub chunk_size: [usize; 2],
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DataFile {
    /// Without its folder.
    pub name: String,
    pub sha256: String,
    pub rows: usize,
}

impl Coverage {
    /// A sentence for each way in which a request lies outside it.
    pub fn warnings(
        &self,
        prompt_tokens: usize,
        temperature: f32,
        chunk_size: usize,
    ) -> impl Iterator<Item = String> + use<> {
        fn outside<T: PartialOrd + Display>(name: &str, value: T, [least, most]: [T; 2]) -> Option<String> {
            let range = if least == most { format!("{least}") } else { format!("{least} to {most}") };
            (value < least || value > most).then(|| {
                format!("{name} is {value}, and the profile was calibrated on {range}, so scores may be off")
            })
        }
        [
            outside("the prompt's length in tokens", prompt_tokens, self.prompt_tokens),
            outside("temperature", temperature, self.temperature),
            outside("chunk_size", chunk_size, self.chunk_size),
        ]
        .into_iter()
        .flatten()
    }
}
