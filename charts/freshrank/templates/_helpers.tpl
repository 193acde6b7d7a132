{{- define "freshrank.labels" -}}
app.kubernetes.io/name: freshrank
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "freshrank.image" -}}
{{ required "Set `image` to the one that you have built from freshrank's Dockerfile." .Values.image }}
{{- end }}

{{- define "freshrank.claim" -}}
{{ .Values.serving.volume.existingClaim | default (printf "%s-serving" .Release.Name) }}
{{- end }}

{{/* A stage's values as JSON, given Values and the entries to lay over `default`. Maps are merged, and lists are joined. */}}
{{- define "freshrank.stage" -}}
{{- $stage := deepCopy .Values.stages.default }}
{{- range .entries }}
{{- $entry := deepCopy (get $.Values.stages .) }}
{{- range list "tolerations" "secrets" "volumes" "volumeMounts" }}
{{- $_ := set $entry . (concat (get $stage .) (get $entry . | default list) | default list) }}
{{- end }}
{{- $stage = mergeOverwrite $stage $entry }}
{{- end }}
{{- toJson $stage }}
{{- end }}

{{/* Every pod runs as the image's user, and so can read what the others wrote to the folder of models. */}}
{{- define "freshrank.podDefaults" -}}
enableServiceLinks: false {{- /* A Service's variables could be taken for settings. */}}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 50000
  runAsGroup: 0
  fsGroup: 50000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "freshrank.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "freshrank.environment" -}}
{{- range list "FRESHRANK_BULK_STORAGE" "FRESHRANK_MLFLOW_URI" "FRESHRANK_AIRFLOW_URL" }}
{{- $_ := required (printf "Set `settings.%s`." .) (get $.Values.settings .) }}
{{- end }}
{{- $own := dict "HOME" "/tmp" "FRESHRANK_SERVING_FOLDER" "/serving" "FRESHRANK_SERVING_MOUNT" "/models" }}
{{- $_ := set $own "FRESHRANK_SERVING_URL" (printf "dns+http://%s-serving-replicas.%s.svc:8501" .Release.Name .Release.Namespace) }}
{{- range $name, $value := mergeOverwrite $own .Values.settings }}
- {name: {{ $name }}, value: {{ include "freshrank.text" $value | replace "$" "$$" | quote }}}
{{- end }}
{{- end }}

{{/* Helm would write a million as 1e+06. */}}
{{- define "freshrank.text" -}}
{{ if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end }}
{{- end }}

{{/* The pod of a short command that needs only the settings. It is given Values, Release and command. */}}
{{- define "freshrank.commandPod" -}}
{{- $stage := .Values.stages.default -}}
metadata:
  labels: {{ toJson (merge (include "freshrank.labels" . | fromYaml) $stage.labels) }}
  annotations: {{ toJson $stage.annotations }}
spec:
  {{- include "freshrank.podDefaults" . | nindent 2 }}
  serviceAccountName: {{ $stage.serviceAccountName | default "default" }} {{- /* The migration precedes the chart's. */}}
  automountServiceAccountToken: false
  restartPolicy: Never
  nodeSelector: {{ toJson $stage.nodeSelector }}
  tolerations: {{ toJson $stage.tolerations }}
  containers:
    - name: freshrank
      image: {{ include "freshrank.image" . }}
      command: {{ toJson .command }}
      {{- include "freshrank.containerSecurity" . | nindent 6 }}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
      envFrom:
        {{- range prepend $stage.secrets .Values.secret }}
        - secretRef: {name: {{ . }}}
        {{- end }}
      env: {{- include "freshrank.environment" . | nindent 8 }}
      volumeMounts: {{ toJson (prepend $stage.volumeMounts (dict "name" "tmp" "mountPath" "/tmp")) }}
  volumes: {{ toJson (prepend $stage.volumes (dict "name" "tmp" "emptyDir" dict)) }}
{{- end }}
