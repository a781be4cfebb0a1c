//! The settings to compare, as the command line gives them.

use std::str::FromStr;

use anyhow::{Context, anyhow, ensure};
use game_core::{Mode, OnFlag, Overrides, Settings};
use serde_json::{Map, Value};

/// Changes to the default settings, such as `edit,prior=decay,eta=2`. A bare word is a mode, or `default`.
#[derive(Clone, Debug)]
pub struct Run {
    pub(super) name: String,
    changes: Map<String, Value>,
    /// In a sweep, the run that it varies, and its value.
    pub(super) point: Option<(String, f64)>,
}

/// One numeric setting's values, such as `eta=0.5,1,2`.
#[derive(Clone, Debug)]
pub struct Sweep {
    pub(super) key: String,
    values: Vec<f64>,
}

impl FromStr for Run {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let name = text.to_lowercase().replace(char::is_whitespace, "");
        let change = |part: &str| {
            let (key, value) = part.split_once('=').unwrap_or(("mode", part));
            (key.to_owned(), serde_json::from_str(value).unwrap_or_else(|_| value.into()))
        };
        let changes = name.split(',').filter(|&part| part != "default").map(change).collect();
        let run = Self { name, changes, point: None };
        run.settings(|_| Settings::PAPER)?;
        Ok(run)
    }
}

impl FromStr for Sweep {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (key, values) =
            text.split_once('=').context("expected a setting and its values, such as eta=0.5,1,2")?;
        let values = values
            .split(',')
            .map(|value| value.trim().parse().with_context(|| format!("{value:?} is not a number")));
        Ok(Self { key: key.trim().to_lowercase(), values: values.collect::<anyhow::Result<_>>()? })
    }
}

impl Run {
    /// `defaults_in` gives the defaults of the run's mode, or of none.
    pub(super) fn settings(
        &self,
        defaults_in: impl Fn(Option<Mode>) -> Settings,
    ) -> anyhow::Result<Settings> {
        let defaults = defaults_in(self.changes.get("mode").and_then(|mode| mode.as_str()?.parse().ok()));
        let mut json = defaults.to_json();
        json.extend(self.changes.clone());
        let settings: Settings =
            serde_path_to_error::deserialize(Value::Object(json)).map_err(|error| anyhow!("{error}"))?;
        defaults.with(&overrides(&settings)).map_err(|error| anyhow!("in the run {}, {error}", self.name))
    }
}

pub fn overrides(settings: &Settings) -> Overrides {
    Overrides {
        mode: Some(settings.mode),
        prior: Some(settings.prior),
        direction: Some(settings.direction),
        eta: Some(settings.eta),
        lambda: Some(settings.lambda),
        epsilon: Some(settings.epsilon),
        chunk_size: Some(settings.chunk_size),
        max_attempts: Some(settings.max_attempts),
        flag_below: Some(settings.flag_below),
        on_flag: Some(if settings.mode == Mode::Off { OnFlag::Report } else { settings.on_flag }),
    }
}

/// Mode `off`, then each run at each of the sweep's values.
pub fn expand(runs: &[Run], sweep: Option<&Sweep>) -> anyhow::Result<Vec<Run>> {
    let mut all = vec!["off".parse::<Run>()?];
    for run in runs.iter().filter(|run| run.name != "off") {
        let Some(Sweep { key, values }) = sweep else {
            all.push(run.clone());
            continue;
        };
        for &value in values {
            let varied: Run = format!("{},{key}={value}", run.name).parse().context("in --sweep")?;
            all.push(Run { point: Some((run.name.clone(), value)), ..varied });
        }
    }
    ensure!(sweep.is_none() || all.len() > 1, "--sweep needs a run other than off");
    Ok(all)
}
