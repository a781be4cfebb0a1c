//! JSON Lines files, plain or gzipped.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use serde_json::{Map, Value};

/// Opens a file, or standard input for `-`, as text.
pub fn open(path: &Path) -> io::Result<impl BufRead + use<>> {
    let mut bytes: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz")) {
        bytes = Box::new(flate2::read::MultiGzDecoder::new(bytes));
    }
    Ok(BufReader::new(encoding_rs_io::DecodeReaderBytes::new(bytes)))
}

/// Calls `take` with each row's file and line, and its fields less the nulls. Errors get that place.
/// A near miss of one of `keys` is an error.
pub fn read(
    path: &Path,
    keys: &[&str],
    mut take: impl FnMut(&str, Map<String, Value>) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut any = false;
    for (index, line) in open(path).with_context(|| path.display().to_string())?.lines().enumerate() {
        let place = format!("{}, line {}", path.display(), index + 1);
        let line = line.with_context(|| place.clone())?;
        // Files that were joined with `cat` have a byte-order mark at each seam.
        let line = line.trim_start_matches('\u{feff}').trim();
        if !line.is_empty() {
            fields(line, keys).and_then(|fields| take(&place, fields)).context(place)?;
            any = true;
        }
    }
    ensure!(any, "{} has no rows", path.display());
    Ok(())
}

fn fields(line: &str, keys: &[&str]) -> anyhow::Result<Map<String, Value>> {
    let mut fields: Map<String, Value> =
        serde_json::from_str(line).context("each line must be one JSON object")?;
    fields.retain(|_, value| !value.is_null());
    // Unknown keys pass, so a `Question` would turn a question into a summary in silence.
    let misspelt =
        |key: &&String| keys.iter().any(|name| key != name && key.trim().eq_ignore_ascii_case(name));
    if let Some(key) = fields.keys().find(misspelt) {
        bail!("the key {key:?} must be spelt {:?}", key.trim().to_lowercase());
    }
    Ok(fields)
}
