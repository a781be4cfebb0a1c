# These defaults run on any node's CPU. values-a100.yaml adds a GPU.

image:
  # Build it from the Dockerfile, and push it to a registry of yours.
  repository: game
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 2

model: HuggingFaceTB/SmolLM2-360M-Instruct
# A commit, so that every replica serves the same weights.
revision: ""
device: auto
# More flags of `game serve`, such as [--max-model-len, "8192"].
args: []
env: []

# Set one of the three.
apiKey:
  # A Secret whose `api-keys` entry has one key a line.
  existingSecret: ""
  value: ""
  # Serve anyone who can reach the pods.
  none: false

# For a gated or private model.
hfToken:
  # A Secret with a `hf-token` entry.
  existingSecret: ""
  value: ""

# In place of the built-in profile. Set `json` or `existingClaim`.
profile:
  # The file's text, under 1 MiB: --set-file profile.json=my.json
  json: ""
  existingClaim: ""
  path: profile.json

modelCache:
  # With none, each pod downloads the model as it starts.
  existingClaim: ""

# How long a pod may take to download and load the model.
startupSeconds: 1800
# After SIGTERM, a pod serves on for the first, while it is taken out of rotation, and then drains for the second.
unreadySeconds: 10
drainSeconds: 120

resources:
  requests:
    cpu: "2"
    memory: 6Gi
  limits:
    memory: 6Gi
runtimeClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
podAnnotations: {}

strategy:
  type: RollingUpdate
  rollingUpdate:
    maxSurge: 1
    maxUnavailable: 0

disruptionBudget:
  enabled: true
  maxUnavailable: 1

service:
  type: ClusterIP
  port: 8000

# Runs `game calibrate` once, on a GPU if `resources` has a limit for nvidia.com/gpu. It resumes if its pod is lost.
calibration:
  enabled: false
  # Holds the data, and receives the profile.
  existingClaim: ""
  data: [train.jsonl]
  out: profile.json
  args: []
  resources:
    requests:
      cpu: "8"
      memory: 12Gi
  nodeSelector: {}
  tolerations: []

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# A ConfigMap that Grafana's sidecar finds by its label.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# Needs KEDA, and a Prometheus that scrapes the ServiceMonitor. It replaces `replicas`.
keda:
  enabled: false
  prometheusUrl: ""
  minReplicas: 1
  maxReplicas: 8
  # Replicas are added while more than this many requests wait for each.
  waitingPerReplica: 4
  # A queue empties once there are enough replicas, so running requests hold the count up.
  runningPerReplica: 48

# Needs the Gateway API Inference Extension, and an endpoint picker for this pool.
inferencePool:
  enabled: false
  endpointPicker:
    # The picker's Service.
    name: ""
    port: 9002
    failureMode: FailOpen
