{{- if .Values.inferencePool.enabled }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ include "game.name" . }}
  labels: {{- include "game.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "game.selector" . | nindent 6 }}
  targetPorts:
    - number: 8000
  {{- with .Values.inferencePool.endpointPicker }}
  endpointPickerRef:
    name: {{ required "inferencePool.endpointPicker.name is required" .name | quote }}
    port:
      number: {{ .port }}
    failureMode: {{ .failureMode }}
  {{- end }}
{{- end }}
