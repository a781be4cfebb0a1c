{{- if .Values.calibration.enabled }}
{{- $inputs := pick .Values "calibration" "image" "model" "revision" "env" "hfToken" "modelCache" }}
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be changed, so other inputs make another.
  name: {{ include "game.name" . }}-calibrate-{{ list $inputs .Chart.Version | toJson | sha256sum | trunc 8 }}
  labels: {{- include "game.labels" . | nindent 4 }}
spec:
  backoffLimit: 3
  template:
    spec:
      {{- include "game.pod" . | nindent 6 }}
      restartPolicy: Never
      nodeSelector: {{ toJson .Values.calibration.nodeSelector }}
      tolerations: {{ toJson .Values.calibration.tolerations }}
      containers:
        - name: calibrate
          {{- include "game.container" . | nindent 10 }}
          workingDir: /data
          args:
            - calibrate
            - --device={{ if dig "limits" "nvidia.com/gpu" 0 .Values.calibration.resources }}cuda{{ else }}cpu{{ end }}
            - {{ printf "--out=%s" .Values.calibration.out | quote }}
            {{- range .Values.calibration.data }}
            - {{ printf "--data=%s" . | quote }}
            {{- end }}
            {{- range .Values.calibration.args }}
            - {{ quote . }}
            {{- end }}
          resources: {{ toJson .Values.calibration.resources }}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: data, mountPath: /data}
      volumes:
        {{- include "game.modelCache" . | nindent 8 }}
        - name: data
          persistentVolumeClaim:
            claimName: {{ required "calibration.existingClaim is required" .Values.calibration.existingClaim | quote }}
{{- end }}
