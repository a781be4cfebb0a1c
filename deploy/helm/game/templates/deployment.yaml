{{- $name := include "game.name" . }}
{{- $keyed := or .Values.apiKey.existingSecret .Values.apiKey.value }}
{{- if eq (not $keyed) (not .Values.apiKey.none) }}
{{- fail "set apiKey.existingSecret or apiKey.value, or else apiKey.none=true to serve anyone" }}
{{- end }}
{{- if and .Values.profile.json .Values.profile.existingClaim }}
{{- fail "set profile.json or profile.existingClaim, but not both" }}
{{- end }}
{{- $profiled := or .Values.profile.json .Values.profile.existingClaim }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "game.labels" . | nindent 4 }}
spec:
  {{- if not .Values.keda.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    type: {{ .Values.strategy.type }}
    {{- if eq .Values.strategy.type "RollingUpdate" }}
    rollingUpdate: {{ toJson .Values.strategy.rollingUpdate }}
    {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds .Values.drainSeconds 600 }}
  selector:
    matchLabels: {{- include "game.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "game.selector" . | nindent 8 }}
      annotations:
        # These are read only at the start, so a change to one replaces the pods.
        checksum/files: {{ list .Values.apiKey.value .Values.hfToken.value .Values.profile.json | toJson | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "game.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.unreadySeconds .Values.drainSeconds 5 }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "game.selector" . | nindent 14 }}
      containers:
        - name: game
          {{- include "game.container" . | nindent 10 }}
          args:
            - serve
            - --device={{ .Values.device }}
            - --unready-seconds={{ int .Values.unreadySeconds }}
            - --drain-seconds={{ int .Values.drainSeconds }}
            - --log-format=json
            - {{ if $keyed }}--api-key-file=/etc/game/keys/api-keys{{ else }}--no-auth{{ end }}
            {{- if $profiled }}
            - {{ printf "--profile=/etc/game/profile/%s" .Values.profile.path | quote }}
            {{- end }}
            {{- range .Values.args }}
            - {{ quote . }}
            {{- end }}
          ports:
            - name: http
              containerPort: 8000
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: {{ add1 (div .Values.startupSeconds 5) }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: models, mountPath: /models}
            {{- if $keyed }}
            - {name: keys, mountPath: /etc/game/keys, readOnly: true}
            {{- end }}
            {{- if $profiled }}
            - {name: profile, mountPath: /etc/game/profile, readOnly: true}
            {{- end }}
      volumes:
        {{- include "game.modelCache" . | nindent 8 }}
        {{- if $keyed }}
        - name: keys
          secret:
            secretName: {{ .Values.apiKey.existingSecret | default $name | quote }}
            items: [{key: api-keys, path: api-keys}]
        {{- end }}
        {{- if .Values.profile.json }}
        - name: profile
          configMap:
            name: {{ $name }}-profile
        {{- else if $profiled }}
        - name: profile
          persistentVolumeClaim:
            claimName: {{ .Values.profile.existingClaim | quote }}
            readOnly: true
        {{- end }}
