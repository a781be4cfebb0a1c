{{- if or .Values.apiKey.value .Values.hfToken.value }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "game.name" . }}
  labels: {{- include "game.labels" . | nindent 4 }}
data:
  {{- with .Values.apiKey.value }}
  api-keys: {{ toString . | b64enc | quote }}
  {{- end }}
  {{- with .Values.hfToken.value }}
  hf-token: {{ toString . | b64enc | quote }}
  {{- end }}
{{- end }}
