{{- if .Values.watchdog.enabled }}
{{- $labels := set (include "freshrank.labels" . | fromYaml) "app.kubernetes.io/component" "watchdog" }}
{{- $probe := .Values.watchdog.probe | default .Values.settings.FRESHRANK_AIRFLOW_URL }}
{{- $command := list "freshrank" "watchdog" "--listen=0.0.0.0:9464" (printf "--probe=%s" $probe) }}
{{- $pod := include "freshrank.commandPod" (dict "Values" .Values "Release" .Release "command" $command) | fromYaml }}
{{- $scraping := dict "prometheus.io/scrape" "true" "prometheus.io/port" "9464" }}
{{- $pod = mergeOverwrite $pod (dict "metadata" (dict "labels" $labels "annotations" $scraping) "spec" (dict "restartPolicy" "Always")) }}
{{- $_ := set (first $pod.spec.containers) "ports" (list (dict "name" "metrics" "containerPort" 9464)) }}
# It is no CronJob, because it must remember whom it has paged while the database is down.
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ .Release.Name }}-watchdog, labels: {{ toJson $labels }}}
spec:
  selector: {matchLabels: {{ toJson $labels }}}
  template: {{ toJson $pod }}
{{- end }}
