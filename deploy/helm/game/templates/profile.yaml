{{- if .Values.profile.json }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "game.name" . }}-profile
  labels: {{- include "game.labels" . | nindent 4 }}
data:
  {{ .Values.profile.path | quote }}: {{ .Values.profile.json | toJson }}
{{- end }}
