use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::ensure;
use game_engine::{Profile, profiles};

use crate::args::ModelArgs;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a profile from plain JSON: weights (layer-major, one per head), intercept, threshold, and optionally edit
    Import {
        file: PathBuf,
        #[command(flatten)]
        model: ModelArgs,
        /// Where to write the profile
        #[arg(long)]
        out: PathBuf,
    },
    /// Print a profile's settings and measured results
    Show {
        /// [default: the built-in profiles]
        file: Option<PathBuf>,
    },
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Import { file, model, out } => {
            let profile = profiles::import(&file, &model.model, model.revision.as_deref())?;
            ensure!(
                out.canonicalize().ok() != file.canonicalize().ok(),
                "--out is the file being imported, which would be lost"
            );
            profiles::write(&profile, &out)?;
            eprintln!("Wrote {}. Serve it with --profile.", out.display());
        }
        Command::Show { file: Some(file) } => show(&profiles::read(&file)?)?,
        Command::Show { file: None } => profiles::built_in().try_for_each(|profile| show(&profile))?,
    }
    Ok(())
}

fn show(profile: &Profile) -> anyhow::Result<()> {
    let Profile {
        format,
        model,
        origin,
        results,
        defaults,
        retry_temperature,
        edited_detectors,
        learned_edit,
        ..
    } = profile;
    let line = |name: &str, value: &dyn ToString| {
        writeln!(io::stdout(), "{name:<20}{}", value.to_string().replace(char::is_control, " "))
    };
    let parts = [
        ("config", true),
        ("chat template", model.fingerprint.chat_template.is_some()),
        ("weights", model.fingerprint.weights.is_some()),
    ];

    line("model", &format!("{} ({} layers of {} heads)", model.name, model.layers, model.heads))?;
    line(
        "fingerprint of",
        &parts.iter().filter(|part| part.1).map(|part| part.0).collect::<Vec<_>>().join(", "),
    )?;
    line("origin", origin)?;
    line("format", format)?;
    line("detectors", &format!("1 for plain attention, {} for edits", edited_detectors.len()))?;
    line("learned edit", &if learned_edit.is_some() { "yes" } else { "no" })?;
    for (name, value) in defaults.to_json() {
        line(&name, &value.to_string().trim_matches('"'))?;
    }
    line("retry_temperature", retry_temperature)?;
    if results.is_empty() {
        line("results", &"none measured")?;
    }
    for (name, value) in results {
        line("result", &format!("{name}: {value}"))?;
    }
    Ok(())
}
