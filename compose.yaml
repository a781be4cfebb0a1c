# GAME_API_KEY=… docker compose up --build cuda      or: … up --build cpu

x-game: &game
  environment:
    GAME_API_KEY: ${GAME_API_KEY:?choose an API key}
    GAME_MODEL: ${GAME_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
    HF_TOKEN:
  # Drop the address to let other machines in.
  ports: ["127.0.0.1:8000:8000"]
  volumes: ["models:/models"]
  read_only: true
  cap_drop: [ALL]
  restart: unless-stopped
  # Longer than --drain-seconds.
  stop_grace_period: 30s

services:
  cuda:
    <<: *game
    build: { context: ., target: cuda }
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }

  cpu:
    <<: *game
    build: { context: ., target: cpu }
    profiles: [cpu]

volumes:
  models:
