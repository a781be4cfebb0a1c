//! The `game` binary.

mod args;
mod bench;
mod calibrate;
mod dataset;
mod generate;
mod log;
mod profile;
mod serve;
mod terminal;

use std::process::ExitCode;

use clap::Parser;

/// An inference server that keeps a model's answers true to the documents in its prompt.
#[derive(Parser)]
#[command(name = "game", version)]
enum Command {
    /// Serve a model over OpenAI's HTTP API
    Serve(Box<serve::Args>),
    /// Answer one prompt, or a JSONL batch, without a server
    Generate(Box<generate::Args>),
    /// Import and inspect profiles
    #[command(subcommand)]
    Profile(profile::Command),
    /// Fit a profile to a model, on your own documents
    Calibrate(Box<calibrate::CalibrateArgs>),
    /// Compare settings with unguarded decoding, on a JSONL
    Eval(Box<calibrate::EvalArgs>),
    /// Measure any OpenAI-compatible server under load
    Bench(bench::Args),
}

fn main() -> ExitCode {
    let command = Command::parse();
    let log = match &command {
        Command::Serve(args) => Some(log::for_server(args.log_format)),
        _ => {
            log::for_command();
            None
        }
    };
    let result = match command {
        Command::Serve(args) => serve::run(*args),
        Command::Generate(args) => generate::run(*args),
        Command::Profile(command) => profile::run(command),
        Command::Calibrate(args) => calibrate::calibrate(*args),
        Command::Eval(args) => calibrate::eval(*args),
        Command::Bench(args) => bench::run(args),
    };
    drop(log);
    let Err(error) = result else { return ExitCode::SUCCESS };
    // A reader such as `head` has seen all that it wants.
    if error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

/// One thread is plenty for I/O, and leaves the cores to the model.
fn block_on<T>(future: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(future)
}
