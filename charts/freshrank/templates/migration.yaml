apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-migration
  labels: {{- include "freshrank.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template: {{- include "freshrank.commandPod" (dict "Values" .Values "Release" .Release "command" (list "freshrank" "migrate")) | nindent 4 }}
