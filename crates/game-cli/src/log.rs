//! Logging, to standard error.

use std::io::{IsTerminal, stderr};

use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::MakeWriter;

/// Past this many that wait to be written, a server's lines are dropped.
const BUFFERED_LINES: usize = 4096;

#[derive(Clone, Copy, PartialEq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

fn init(format: LogFormat, writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn,game=info".into());
    let builder = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(writer);
    match format {
        LogFormat::Text => builder.with_ansi(stderr().is_terminal()).init(),
        LogFormat::Json => builder.json().flatten_event(true).with_span_list(false).init(),
    }
}

pub fn for_command() {
    init(LogFormat::Text, stderr);
}

/// A thread of its own writes the lines, so that a full pipe never holds up a request. Dropping the guard flushes them.
pub fn for_server(format: LogFormat) -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(BUFFERED_LINES).finish(stderr());
    init(format, writer);
    // A formatted message may quote a prompt, as that of a bad slice of a string does.
    std::panic::set_hook(Box::new(|panic| {
        let message = panic.payload().downcast_ref::<&str>().copied().unwrap_or("its message is withheld");
        tracing::error!(
            "panicked at {}: {message}",
            panic.location().map(ToString::to_string).unwrap_or_default()
        );
    }));
    guard
}
