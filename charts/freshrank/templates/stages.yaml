{{- /* Airflow makes each task's Job from one of these, and sets the first container's command. */}}
{{- range $name, $_ := omit .Values.stages "default" }}
{{- $entries := ternary (list "train" $name) (list $name) (eq $name "experiment") }}
{{- $stage := include "freshrank.stage" (dict "Values" $.Values "entries" $entries) | fromJson }}
{{- $releases := has $name (list "monitor" "deploy") }}
{{- $drives := eq $name "extract" }}
{{- $startsExecutors := and $drives (gt (int $.Values.spark.executors) 0) }}
{{- $account := $stage.serviceAccountName | default (printf "%s-%s" $.Release.Name (ternary "spark" "stages" $startsExecutors)) }}
---
apiVersion: v1
kind: PodTemplate
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  labels: {{- include "freshrank.labels" $ | nindent 4 }}
template:
  metadata:
    labels: {{ toJson (merge (include "freshrank.labels" $ | fromYaml) $stage.labels) }}
    annotations: {{ toJson $stage.annotations }}
  spec:
    {{- include "freshrank.podDefaults" $ | nindent 4 }}
    serviceAccountName: {{ $account }}
    automountServiceAccountToken: {{ $startsExecutors }}
    restartPolicy: Never
    # A release that is stopped needs this long to put the model servers back.
    terminationGracePeriodSeconds: {{ ternary 90 10 $releases }}
    nodeSelector: {{ toJson $stage.nodeSelector }}
    tolerations: {{ toJson $stage.tolerations }}
    containers:
      - name: stage
        image: {{ $stage.image | default (include "freshrank.image" $) }}
        {{- include "freshrank.containerSecurity" $ | nindent 8 }}
        resources: {{ toJson $stage.resources }}
        envFrom:
          {{- range prepend $stage.secrets $.Values.secret }}
          - secretRef: {name: {{ . }}}
          {{- end }}
        env:
          {{- include "freshrank.environment" $ | nindent 10 }}
          {{- if $drives }}
          - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          - {name: SPARK_CONF_DIR, value: /etc/spark}
          # Executors belong to the pod that is named here, and are deleted with it.
          - name: PYSPARK_SUBMIT_ARGS
            value: --conf spark.driver.host=$(POD_IP) --conf spark.kubernetes.driver.pod.name=$(POD_NAME) pyspark-shell
          {{- end }}
        volumeMounts:
          - {name: tmp, mountPath: /tmp}
          {{- if $releases }}
          - {name: serving, mountPath: /serving}
          {{- end }}
          {{- if $drives }}
          - {name: spark, mountPath: /etc/spark}
          {{- end }}
          {{- range $stage.volumeMounts }}
          - {{ toJson . }}
          {{- end }}
        workingDir: /tmp
    volumes:
      - {name: tmp, emptyDir: {}}
      {{- if $releases }}
      - {name: serving, persistentVolumeClaim: {claimName: {{ include "freshrank.claim" $ }}}}
      {{- end }}
      {{- if $drives }}
      - {name: spark, configMap: {name: {{ $.Release.Name }}-spark}}
      {{- end }}
      {{- range $stage.volumes }}
      - {{ toJson . }}
      {{- end }}
{{- end }}
