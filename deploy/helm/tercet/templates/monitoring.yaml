{{- $release := include "tercet.name" . }}
{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "tercet.metadata" (list $ "" .labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{ include "tercet.selector" (list $ "") }}
  endpoints:
    {{- $interval := .interval }}
    {{- /* Each gateway and each router, under one job: the dashboard, the alerts and the autoscalers sum over it. */}}
    {{- range $port := list "http" "metrics" }}
    - port: {{ $port }}
      interval: {{ quote $interval }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ $release }}}
      {{- if and (eq $port "http") $.Values.secrets.apiKey.name }}
      authorization:
        credentials: {{ toJson $.Values.secrets.apiKey }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}

{{- if .Values.monitoring.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "tercet.metadata" (list . "" .Values.monitoring.alerts.labels) | nindent 2 }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tercet.metadata" (list . "dashboard" .Values.monitoring.dashboard.labels) | nindent 2 }}
data:
  tercet.json: {{ .Files.Get "monitoring/dashboard.json" | include "tercet.json" }}
{{- end }}
