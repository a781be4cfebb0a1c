//! Connections, and shutting down.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::http::HeaderValue;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tokio_io_timeout::TimeoutWriter;

use crate::{Api, Keys, routes};

/// Time for the last errors to reach their clients.
const FLUSH: Duration = Duration::from_millis(500);
/// How long a connection beyond [`Config::max_connections`] has to send its request.
const CROWDED_PATIENCE: Duration = Duration::from_millis(800);
const MAX_HEADER_BYTES: usize = 64 << 10;

/// `docs/cli.md` describes each of these under its flag.
pub struct Config {
    pub keys: Keys,
    pub allow_origins: Vec<Origin>,
    pub max_connections: usize,
    pub idle: Duration,
    pub unready: Duration,
}

/// A web page's scheme, host and port, as a browser sends them, or `*`.
#[derive(Clone, Debug)]
pub struct Origin(pub(crate) HeaderValue);

impl std::str::FromStr for Origin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().trim_end_matches('/').to_lowercase();
        let is_origin =
            text.split_once("://").is_some_and(|(_, host)| !host.is_empty() && !host.contains(['/', '*']));
        let value = HeaderValue::try_from(&text).ok().filter(|_| is_origin || text == "*");
        value.map(Self).ok_or("expected an origin with no path, such as https://app.example.com, or *")
    }
}

/// Serves until `stop` returns. It then turns unready, stops listening, and lets running requests
/// finish until `deadline` returns. Those that are left get an error. It fails if the engine dies.
pub async fn serve(
    api: Api,
    config: Config,
    listener: TcpListener,
    stop: impl Future<Output = ()>,
    deadline: impl Future<Output = ()>,
) -> io::Result<()> {
    let (stopping, connections) = (Arc::new(AtomicBool::new(false)), GracefulShutdown::new());
    let router = routes::router(api.clone(), &config, stopping.clone());
    let mut deadline = pin!(deadline);
    // It goes on serving while balancers notice. Says whether there is time left to drain.
    let turn_unready = async {
        stop.await;
        stopping.store(true, Ordering::Relaxed);
        tokio::select! {
            biased;
            () = &mut deadline => false,
            () = sleep(config.unready) => true,
        }
    };
    let may_drain = tokio::select! {
        never = accept(listener, router, &config, &connections) => never,
        may_drain = turn_unready => may_drain,
        () = api.engine().stopped() => false,
    };
    let cut_off = async {
        if may_drain {
            tokio::select! {
                () = deadline => {}
                () = api.engine().stopped() => {}
            }
        }
        api.close();
        sleep(FLUSH).await;
    };
    tokio::select! {
        () = connections.shutdown() => {}
        () = cut_off => {}
    }
    if api.engine().is_running() { Ok(()) } else { Err(io::Error::other("the engine has stopped")) }
}

/// Idle connections cannot lock others out: one beyond the limit is still served, but only once, and at once.
async fn accept(
    mut listener: TcpListener,
    router: Router,
    config: &Config,
    connections: &GracefulShutdown,
) -> ! {
    let places = Arc::new(Semaphore::new(config.max_connections.min(Semaphore::MAX_PERMITS)));
    loop {
        let (socket, _) = Listener::accept(&mut listener).await;
        // Frames are small, and each should leave at once.
        let _ = socket.set_nodelay(true);
        let mut socket = TimeoutWriter::new(socket);
        socket.set_timeout(Some(config.idle));
        let place = places.clone().try_acquire_owned().ok();
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(if place.is_some() { config.idle } else { CROWDED_PATIENCE })
            .keep_alive(place.is_some())
            .max_buf_size(MAX_HEADER_BYTES)
            .serve_connection(TokioIo::new(Box::pin(socket)), TowerToHyperService::new(router.clone()));
        let connection = connections.watch(connection);
        tokio::spawn(async move {
            let _place = place;
            // An error here is a client's hang-up or timeout.
            let _ = connection.await;
        });
    }
}
