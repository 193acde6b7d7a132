{{- $labels := include "freshrank.labels" . | fromYaml }}
{{- $serving := list (dict "ports" (list (dict "port" 8501))) }}
{{- with .Values.serving.grpcFrom }}
{{- $serving = append $serving (dict "ports" (list (dict "port" 8500)) "from" .) }}
{{- end }}
{{- /* The first policy shuts every pod of the release, and each of the others opens some. */}}
{{- $policies := dict "default" (dict "selector" dict "ingress" list) }}
{{- $_ := set $policies "serving" (dict "selector" (dict "app.kubernetes.io/component" "serving") "ingress" $serving) }}
{{- if .Values.watchdog.enabled }}
{{- $metrics := list (dict "ports" (list (dict "port" 9464))) }}
{{- $_ := set $policies "watchdog" (dict "selector" (dict "app.kubernetes.io/component" "watchdog") "ingress" $metrics) }}
{{- end }}
{{- /* The workers that train or score reach each other, and so do Spark's driver and executors. */}}
{{- range list "train" "evaluate" "extract" }}
{{- $own := merge (dict "freshrank/stage" .) $labels }}
{{- $peers := list (dict "from" (list (dict "podSelector" (dict "matchLabels" $own)))) }}
{{- $_ := set $policies . (dict "selector" $own "ingress" $peers) }}
{{- end }}
{{- range $name, $policy := $policies }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: {{ $.Release.Name }}-{{ $name }}, labels: {{ toJson $labels }}}
spec:
  podSelector: {matchLabels: {{ toJson (merge $policy.selector $labels) }}}
  policyTypes: [Ingress]
  ingress: {{ toJson $policy.ingress }}
{{- end }}
