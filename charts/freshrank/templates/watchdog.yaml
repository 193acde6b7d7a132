{{- if .Values.watchdog.schedule }}
{{- $command := list "freshrank" "watchdog" (printf "--probe=%s" (.Values.watchdog.probe | default .Values.settings.FRESHRANK_AIRFLOW_URL)) }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ .Release.Name }}-watchdog
  labels: {{- include "freshrank.labels" . | nindent 4 }}
spec:
  schedule: {{ quote .Values.watchdog.schedule }}
  concurrencyPolicy: Forbid
  successfulJobsHistoryLimit: 1
  jobTemplate:
    spec:
      backoffLimit: 0  # It fails for as long as an incident is open.
      activeDeadlineSeconds: 900
      template: {{- include "freshrank.commandPod" (dict "Values" .Values "Release" .Release "command" $command) | nindent 8 }}
{{- end }}
