{{- $extract := include "freshrank.stage" (dict "Values" .Values "entries" (list "extract")) | fromJson }}
{{- $conf := dict "spark.master" "local[*]" "spark.authenticate" "true" "spark.log.level" "WARN" "spark.ui.enabled" "false" "spark.ui.showConsoleProgress" "false" }}
{{- if gt (int .Values.spark.executors) 0 }}
{{- $_ := set $conf "spark.master" "k8s://https://kubernetes.default.svc" }}
{{- $_ := set $conf "spark.executor.instances" .Values.spark.executors }}
{{- $_ := set $conf "spark.kubernetes.namespace" .Release.Namespace }}
{{- $_ := set $conf "spark.kubernetes.container.image" ($extract.image | default (include "freshrank.image" .)) }}
{{- $_ := set $conf "spark.kubernetes.executor.podTemplateFile" "/etc/spark/executor.yaml" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-spark
  labels: {{- include "freshrank.labels" . | nindent 4 }}
data:
  spark-defaults.conf: |
    {{- range $key, $value := mergeOverwrite $conf .Values.spark.conf }}
    {{ $key }} {{ include "freshrank.text" $value }}
    {{- end }}
  # Executors are placed like the driver, and have its credentials. Their size is Spark's to set.
  executor.yaml: |
    apiVersion: v1
    kind: Pod
    metadata:
      labels: {{ toJson (merge (dict "freshrank/stage" "extract") (include "freshrank.labels" . | fromYaml) $extract.labels) }}
      annotations: {{ toJson $extract.annotations }}
    spec:
      {{- include "freshrank.podDefaults" . | nindent 6 }}
      serviceAccountName: {{ $extract.serviceAccountName | default (printf "%s-stages" .Release.Name) }}
      automountServiceAccountToken: false
      nodeSelector: {{ toJson $extract.nodeSelector }}
      tolerations: {{ toJson $extract.tolerations }}
      containers:
        - name: executor
          {{- include "freshrank.containerSecurity" . | nindent 10 }}
          envFrom:
            {{- range prepend $extract.secrets .Values.secret }}
            - secretRef: {name: {{ . }}}
            {{- end }}
          env: {{- include "freshrank.environment" . | nindent 12 }}
          volumeMounts: {{ toJson (prepend $extract.volumeMounts (dict "name" "tmp" "mountPath" "/tmp")) }}
          workingDir: /tmp
      volumes: {{ toJson (prepend $extract.volumes (dict "name" "tmp" "emptyDir" dict)) }}
