use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::ensure;
use game_engine::{Profile, Settings, profiles};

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

pub fn show(profile: &Profile) -> anyhow::Result<()> {
    let Profile {
        format,
        model,
        origin,
        results,
        defaults,
        retry_temperature,
        edited_detectors,
        learned_edit,
        response_detector,
        coverage,
        data,
        source_heads,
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
    let (edited, responses) = (edited_detectors.len(), usize::from(response_detector.is_some()));
    line("detectors", &format!("1 for plain attention, {edited} for edits, {responses} for responses"))?;
    line("features", &profile.features())?;
    line("learned edit", &if learned_edit.is_some() { "yes" } else { "no" })?;
    line("source heads", &source_heads.len())?;
    for (name, value) in defaults.to_json() {
        line(&name, &value.to_string().trim_matches('"'))?;
    }
    for settings in &profile.other_modes {
        let Settings { mode, eta, lambda, flag_below, .. } = settings;
        line(&format!("in mode {mode}"), &format!("eta {eta}, lambda {lambda}, flag_below {flag_below}"))?;
    }
    line("retry_temperature", retry_temperature)?;
    if let Some(coverage) = coverage {
        let ([shortest, longest], [coldest, hottest]) = (coverage.prompt_tokens, coverage.temperature);
        line(
            "calibrated on",
            &format!("prompts of {shortest} to {longest} tokens, temperatures {coldest} to {hottest}"),
        )?;
    }
    for file in data {
        line("data", &format!("{} ({} rows, SHA-256 {})", file.name, file.rows, file.sha256))?;
    }
    if results.is_empty() {
        line("results", &"none measured")?;
    }
    for (name, value) in results {
        line("result", &format!("{name}: {value}"))?;
    }
    Ok(())
}
