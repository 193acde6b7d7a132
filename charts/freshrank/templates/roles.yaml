apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-stages
  labels: {{- include "freshrank.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}-airflow
  labels: {{- include "freshrank.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [podtemplates, pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [pods, events], verbs: [list]}
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get, list, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .Release.Name }}-airflow
  labels: {{- include "freshrank.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-airflow}
subjects: {{ toJson .Values.airflow.subjects }}
{{- if gt (int .Values.spark.executors) 0 }}
{{- $account := .Values.stages.extract.serviceAccountName | default .Values.stages.default.serviceAccountName }}
{{- if not $account }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-spark
  labels: {{- include "freshrank.labels" . | nindent 4 }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}-spark
  labels: {{- include "freshrank.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, get, list, watch, patch, delete, deletecollection]}
  - {apiGroups: [""], resources: [configmaps], verbs: [create, get, list, delete, deletecollection]}
  # The driver also tries to clear away Services and volume claims as it stops, and logs that it may not. It makes none,
  # and the right to delete them would reach the model servers' own.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .Release.Name }}-spark
  labels: {{- include "freshrank.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-spark}
subjects:
  - {kind: ServiceAccount, namespace: {{ .Release.Namespace }}, name: {{ $account | default (printf "%s-spark" .Release.Name) }}}
{{- end }}
