{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "game.name" . }}-dashboard
  labels: {{- include "game.labels" . | nindent 4 }}
    {{- toYaml .Values.dashboard.labels | nindent 4 }}
data:
  game.json: {{ .Files.Get "dashboards/game.json" | toJson }}
{{- end }}
