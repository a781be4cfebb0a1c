use std::net::TcpListener;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};
use game_engine::{Engine, Options};
use game_server::Api;

use crate::args::EngineArgs;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on
    #[arg(long, env = "GAME_HOST", default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, env = "GAME_PORT", default_value_t = 8000)]
    port: u16,
    /// The model's name in the API [default: --model]
    #[arg(long, env = "GAME_SERVED_MODEL_NAME")]
    served_model_name: Option<String>,
    /// Require this key, as a bearer token, on /v1
    #[arg(long, env = "GAME_API_KEY", hide_env_values = true, value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// Allow listening beyond loopback with no key
    #[arg(long, env = "GAME_NO_AUTH", value_parser = BoolishValueParser::new())]
    no_auth: bool,
    /// Requests accepted beyond --max-running; further ones get a 429
    #[arg(long, env = "GAME_MAX_QUEUE", default_value_t = Options::default().max_queue)]
    max_queue: usize,
    /// How long running requests may go on after SIGTERM or Ctrl-C. A second signal cuts it short
    #[arg(long, env = "GAME_DRAIN_SECONDS", default_value_t = 25)]
    drain_seconds: u32,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    // Bound first, so that a port in use is reported before a long load.
    let listener = TcpListener::bind((args.host.as_str(), args.port))
        .with_context(|| format!("cannot listen on {}:{}", args.host, args.port))?;
    let address = listener.local_addr()?;
    ensure!(
        address.ip().is_loopback() || args.api_key.is_some() || args.no_auth,
        "other machines can reach {address}; set --api-key, or pass --no-auth to serve anyone"
    );
    listener.set_nonblocking(true)?;
    let name = args.served_model_name.unwrap_or_else(|| args.engine.model.model.clone());
    let api = Api::new(Engine::start(args.engine.options(args.max_queue))?, &name);

    crate::block_on(async {
        let stop = signal()?;
        let deadline = async {
            tracing::info!("stopping; running requests have {} s", args.drain_seconds);
            if let Ok(again) = signal() {
                let _ = tokio::time::timeout(Duration::from_secs(args.drain_seconds.into()), again).await;
            }
        };
        tracing::info!("listening on http://{address}");
        Ok(game_server::serve(api, args.api_key, listener.try_into()?, stop, deadline).await?)
    })
}

/// Waits for Ctrl-C or SIGTERM.
fn signal() -> std::io::Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_shutdown()?;
    Ok(async move {
        tokio::select! {
            _ = tokio::signal::ctrl_c() => {}
            _ = terminate.recv() => {}
        }
    })
}
