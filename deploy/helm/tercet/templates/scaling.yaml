{{- /* Disruption budgets and autoscalers. The head has neither: serving goes on while it is away. */ -}}
{{- $release := include "tercet.name" . }}
{{- range $name, $c := omit (include "tercet.components" . | fromJson) "head" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "tercet.metadata" (list $ $name) | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $c.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ include "tercet.selector" (list $ $name) }}
{{- if $c.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "tercet.metadata" (list $ $name) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $release }}-{{ $name }}}
  minReplicas: {{ int $c.autoscaling.minReplicas }}
  maxReplicas: {{ int $c.autoscaling.maxReplicas }}
  {{- if $c.roles }}
  metrics:
    {{- range $role := list "encoder" "prefill" "decode" }}
    {{- if contains (trunc 1 $role) $c.roles }}
    - type: External
      external:
        metric:
          name: tercet_pool_demand
          selector:
            matchLabels: {job: {{ $release }}, pool: {{ $role }}}
        target: {type: AverageValue, averageValue: {{ get $c.autoscaling.targets $role | toString | quote }}}
    {{- end }}
    {{- end }}
  behavior:
    scaleDown:
      {{- /* A worker takes minutes to come back, and its caches go with it. */}}
      stabilizationWindowSeconds: {{ int $c.autoscaling.scaleDownSeconds }}
      policies:
        - {type: Pods, value: 1, periodSeconds: 60}
  {{- else }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int $c.autoscaling.cpuPercent }}}
  {{- end }}
{{- end }}
{{- end }}
