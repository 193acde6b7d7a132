{{- $name := printf "%s-serving" .Release.Name }}
{{- $labels := set (include "freshrank.labels" . | fromYaml) "app.kubernetes.io/component" "serving" | toJson }}
{{- $metrics := "/monitoring/prometheus/metrics" }}
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ $name }}, labels: {{ $labels }}}
spec:
  {{- if not (kindIs "invalid" .Values.serving.replicas) }}
  replicas: {{ .Values.serving.replicas }}
  {{- end }}
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  selector: {matchLabels: {{ $labels }}}
  template:
    metadata:
      labels: {{ $labels }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8501", prometheus.io/path: {{ $metrics }}}
    spec:
      {{- include "freshrank.podDefaults" . | nindent 6 }}
      automountServiceAccountToken: false
      nodeSelector: {{ toJson .Values.serving.nodeSelector }}
      tolerations: {{ toJson .Values.serving.tolerations }}
      initContainers:
        # The server does not start without a config.
        - name: first-config
          image: {{ .Values.serving.image }}
          command:
            - sh
            - -ec
            - |
              cd /models
              test -e models.config && exit
              echo 'model_config_list {}' > ".$HOSTNAME"
              mv --no-clobber ".$HOSTNAME" models.config || test -e models.config
          {{- include "freshrank.containerSecurity" . | nindent 10 }}
          resources: {{ toJson .Values.serving.resources }}
          volumeMounts: [{name: models, mountPath: /models}]
      containers:
        - name: serving
          image: {{ .Values.serving.image }}
          command: [tensorflow_model_server]
          args:
            {{- if .Values.serving.grpcFrom }}
            - --port=8500
            {{- else }}
            # Whoever reaches gRPC can replace the config. The server needs a port or a socket for it.
            - --port=0
            - --grpc_socket_path=/tmp/grpc.sock
            {{- end }}
            - --rest_api_port=8501
            - --model_config_file=/models/models.config
            - --model_config_file_poll_wait_seconds=1
            - --allow_version_labels_for_unavailable_models=true
            - --max_num_load_retries=0
            - --num_load_threads=2
            - --monitoring_config_file=/etc/serving/monitoring.config
          # Each poll would log three lines.
          env: [{name: TF_CPP_MIN_LOG_LEVEL, value: "1"}]
          ports:
            - {name: rest, containerPort: 8501}
            {{- if .Values.serving.grpcFrom }}
            - {name: grpc, containerPort: 8500}
            {{- end }}
          # The ports open once the configured models have loaded.
          startupProbe: {tcpSocket: {port: rest}, periodSeconds: 2, failureThreshold: 450}
          readinessProbe: {httpGet: {port: rest, path: {{ $metrics }}}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {tcpSocket: {port: rest}, periodSeconds: 20}
          # Requests go on coming until the Services have dropped this pod.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          {{- include "freshrank.containerSecurity" . | nindent 10 }}
          resources: {{ toJson .Values.serving.resources }}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: monitoring, mountPath: /etc/serving}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: {{ include "freshrank.claim" . }}}}
        - {name: monitoring, configMap: {name: {{ $name }}}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ $name }}, labels: {{ $labels }}}
data:
  monitoring.config: |
    prometheus_config { enable: true path: "{{ $metrics }}" }
---
# Applications call this one.
apiVersion: v1
kind: Service
metadata: {name: {{ $name }}, labels: {{ $labels }}}
spec:
  selector: {{ $labels }}
  ports:
    {{- if .Values.serving.grpcFrom }}
    - {name: grpc, port: 8500, targetPort: grpc, appProtocol: grpc}
    {{- end }}
    - {name: rest, port: 8501, targetPort: rest, appProtocol: http}
---
# Releases find each ready replica through this one.
apiVersion: v1
kind: Service
metadata: {name: {{ $name }}-replicas, labels: {{ $labels }}}
spec:
  clusterIP: None
  selector: {{ $labels }}
  ports: [{name: rest, port: 8501, targetPort: rest}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: {{ $name }}, labels: {{ $labels }}}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {{ $labels }}}
{{- if not .Values.serving.volume.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteMany]
  {{- if kindIs "string" .Values.serving.volume.storageClassName }}
  storageClassName: {{ quote .Values.serving.volume.storageClassName }}
  {{- end }}
  resources: {requests: {storage: {{ .Values.serving.volume.size }}}}
{{- end }}
