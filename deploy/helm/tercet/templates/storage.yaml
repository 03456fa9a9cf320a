{{- if not .Values.secrets.cluster.name }}
{{- /* An upgrade keeps the secret, or new pods could not join the old. */}}
{{- $existing := lookup "v1" "Secret" .Release.Namespace (include "tercet.name" .) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "tercet.metadata" (list . "") | nindent 2 }}
data:
  secret: {{ dig "data" "secret" (randAlphaNum 48 | b64enc) $existing | quote }}
{{- end }}

{{- if .Values.files }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tercet.metadata" (list . "") | nindent 2 }}
data:
  {{- range $name, $text := .Values.files }}
  {{ quote $name }}: {{ include "tercet.json" $text }}
  {{- end }}
{{- end }}

{{- with .Values.modelCache.claim }}
{{- if .size }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "tercet.metadata" (list $ "") | nindent 2 }}
spec:
  accessModes: [{{ .accessMode }}]
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ toJson .size }}}
{{- end }}
{{- end }}
