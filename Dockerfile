# docker build -t game .                 for A100 and H100
# docker build -t game --target cpu .

FROM rust:1.95.0-bookworm AS rust

FROM rust AS build-cpu
WORKDIR /src
COPY . .
RUN cargo install --locked --path crates/game-cli --root /out

FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS build-cuda
COPY --from=rust /usr/local/rustup /usr/local/rustup
COPY --from=rust /usr/local/cargo /usr/local/cargo
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo CUDA_HOME=/usr/local/cuda
ENV PATH=/usr/local/cargo/bin:$PATH
WORKDIR /src
COPY . .
RUN cargo install --locked --path crates/game-cli --root /out --features cuda

# The last two stages differ only in their base and binary: a stage cannot be shared between bases.
# tini passes on signals, which a first process ignores until it has loaded the model and listens for them.
FROM debian:bookworm-20260824-slim AS cpu
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl tini \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner 10001 --group 10001 /models
USER 10001:10001
ENV HF_HOME=/models GAME_HOST=0.0.0.0 GAME_PORT=8000
VOLUME /models
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m CMD curl --fail --silent --noproxy "*" "http://127.0.0.1:$GAME_PORT/health"
ENTRYPOINT ["tini", "--", "game"]
CMD ["serve"]
COPY --from=build-cpu /out/bin/game /usr/local/bin/game

FROM nvidia/cuda:13.0.2-runtime-ubuntu24.04 AS cuda
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl tini \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner 10001 --group 10001 /models
USER 10001:10001
ENV HF_HOME=/models GAME_HOST=0.0.0.0 GAME_PORT=8000
VOLUME /models
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m CMD curl --fail --silent --noproxy "*" "http://127.0.0.1:$GAME_PORT/health"
ENTRYPOINT ["tini", "--", "game"]
CMD ["serve"]
COPY --from=build-cuda /out/bin/game /usr/local/bin/game
