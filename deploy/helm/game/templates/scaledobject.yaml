{{- if .Values.keda.enabled }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ include "game.name" . }}
  labels: {{- include "game.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    name: {{ include "game.name" . }}
  # With no replica there is no queue to see, so it could never scale up from 0.
  minReplicaCount: {{ max 1 .Values.keda.minReplicas }}
  maxReplicaCount: {{ .Values.keda.maxReplicas }}
  triggers:
    {{- range $state, $threshold := dict "waiting" .Values.keda.waitingPerReplica "running" .Values.keda.runningPerReplica }}
    - type: prometheus
      name: {{ $state }}
      metadata:
        serverAddress: {{ required "keda.prometheusUrl is required" $.Values.keda.prometheusUrl | quote }}
        query: sum(vllm:num_requests_{{ $state }}{namespace="{{ $.Release.Namespace }}",service="{{ include "game.name" $ }}"})
        threshold: {{ quote $threshold }}
    {{- end }}
{{- end }}
