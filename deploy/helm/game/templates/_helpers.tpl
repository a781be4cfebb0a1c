{{/* Short enough for the suffixes that other names add. */}}
{{- define "game.name" -}}
{{- ternary .Release.Name (printf "%s-game" .Release.Name) (contains "game" .Release.Name) | trunc 44 | trimSuffix "-" }}
{{- end }}

{{- define "game.labels" -}}
app.kubernetes.io/name: game
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The component keeps the calibration's pod out of the Service. */}}
{{- define "game.selector" -}}
app.kubernetes.io/name: game
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: server
{{- end }}

{{/* What the server's pods and the calibration's share. */}}
{{- define "game.pod" -}}
automountServiceAccountToken: false
# A Service named game would otherwise set GAME_PORT to a URL.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
{{- end }}

{{- define "game.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (toString (.Values.image.tag | default .Chart.AppVersion)) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
env:
  - name: GAME_MODEL
    value: {{ .Values.model | quote }}
  {{- with .Values.revision }}
  - name: GAME_REVISION
    value: {{ quote . }}
  {{- end }}
  {{- if or .Values.hfToken.existingSecret .Values.hfToken.value }}
  - name: HF_TOKEN
    valueFrom:
      secretKeyRef:
        name: {{ .Values.hfToken.existingSecret | default (include "game.name" .) | quote }}
        key: hf-token
  {{- end }}
  {{- with .Values.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "game.modelCache" -}}
- name: models
  {{- with .Values.modelCache.existingClaim }}
  persistentVolumeClaim:
    claimName: {{ quote . }}
  {{- else }}
  emptyDir: {}
  {{- end }}
{{- end }}
