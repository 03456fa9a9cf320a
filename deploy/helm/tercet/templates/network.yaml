apiVersion: v1
kind: Service
metadata:
  {{- include "tercet.metadata" (list . "gateway") | nindent 2 }}
  annotations: {{ include "tercet.json" (.Values.service.annotations | default dict) }}
spec:
  type: {{ .Values.service.type }}
  selector: {{ include "tercet.selector" (list . "gateway") }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http, appProtocol: http}
---
{{- /* Headless, so that a gRPC client sees every router. Behind one address, it would keep to the first it reached. */}}
apiVersion: v1
kind: Service
metadata:
  {{- include "tercet.metadata" (list . "router") | nindent 2 }}
spec:
  clusterIP: None
  selector: {{ include "tercet.selector" (list . "router") }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}
    - {name: metrics, port: 8081, targetPort: probes, appProtocol: http}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tercet.metadata" (list . "head") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{ include "tercet.selector" (list . "head") }}
  ports:
    - {name: ray, port: 6379, targetPort: ray, appProtocol: tcp}

{{- if .Values.ingress.enabled }}
{{- with .Values.ingress }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "tercet.metadata" (list $ "gateway") | nindent 2 }}
  annotations: {{ include "tercet.json" (.annotations | default dict) }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- $host := required "Give ingress.host." .host }}
  {{- with .tlsSecret }}
  tls:
    - {secretName: {{ quote . }}, hosts: [{{ quote $host }}]}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ include "tercet.name" $ }}-gateway, port: {name: http}}
{{- end }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
---
{{- /* Whoever reaches a NIXL agent can read its pages, so only the release's own pods may. */}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tercet.metadata" (list . "") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{ include "tercet.selector" (list . "") }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{ include "tercet.selector" (list . "") }}
{{- range $name, $ports := dict "gateway" (list 8000) "router" (list 50051 8081) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tercet.metadata" (list $ $name) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{ include "tercet.selector" (list $ $name) }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        {{- range $ports }}
        - {port: {{ . }}, protocol: TCP}
        {{- end }}
      {{- with $.Values.networkPolicy.allowFrom }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
{{- end }}
