apiVersion: v1
kind: Service
metadata:
  name: {{ include "game.name" . }}
  labels: {{- include "game.selector" . | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "game.selector" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.service.port }}
      targetPort: http
