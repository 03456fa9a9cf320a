{{- /* What the schema cannot say. This file makes no object. */ -}}
{{- $_ := required "Name a model, as in --set model=Qwen/Qwen3-VL-8B-Instruct." .Values.model }}

{{- $roles := "" }}
{{- range $name, $c := include "tercet.components" . | fromJson }}
  {{- $roles = print $roles ($c.roles | default "") }}
  {{- if and (dig "autoscaling" "enabled" false $c) (gt (int $c.autoscaling.minReplicas) (int $c.autoscaling.maxReplicas)) }}
    {{- fail (printf "%s: autoscaling.minReplicas is above autoscaling.maxReplicas." $name) }}
  {{- end }}
{{- end }}
{{- range $letter, $role := dict "p" "prefills" "d" "decodes" }}
  {{- if not (contains $letter $roles) }}
    {{- fail (printf "No pool %s: enable one whose roles have %s." $role $letter) }}
  {{- end }}
{{- end }}

{{- if and .Values.modelCache.volume .Values.modelCache.claim.size }}
  {{- fail "Give modelCache.volume or modelCache.claim.size, not both." }}
{{- end }}

{{- $exposed := or .Values.ingress.enabled (ne .Values.service.type "ClusterIP") }}
{{- if and $exposed (not .Values.secrets.apiKey.name) (not .Values.allowAnonymous) }}
  {{- fail "This opens the API outside the cluster with no key. Set secrets.apiKey.name, or allowAnonymous=true." }}
{{- end }}
