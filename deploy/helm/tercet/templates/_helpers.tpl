{{/*
Every value that a user gives is written as JSON or in quotes, or the schema has limited it to a name or a number.
So none can become structure, and none is run as a template.
*/}}

{{/* For free text: JSON, with the control characters escaped that YAML would refuse or change. */}}
{{- define "tercet.json" -}}
{{- $json := toJson . -}}
{{- range untilStep 127 160 1 }}{{ $json = replace (printf "%c" .) (printf "\\u%04x" .) $json }}{{ end -}}
{{- $json -}}
{{- end -}}

{{/* Short enough for a component's name to follow, and valid for a Service. */}}
{{- define "tercet.name" -}}
{{- $name := hasPrefix "tercet" .Release.Name | ternary .Release.Name (print "tercet-" .Release.Name) -}}
{{- if or (gt (len $name) 40) (contains "." $name) -}}
{{- $name = printf "%s-%s" ($name | replace "." "-" | trunc 31) (sha256sum .Release.Name | trunc 8) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{/* Takes (list $ COMPONENT). With an empty component, it selects the whole release. */}}
{{- define "tercet.selector" -}}
{{- $labels := dict "app.kubernetes.io/name" "tercet" "app.kubernetes.io/instance" (first .).Release.Name -}}
{{- with last . }}{{ $_ := set $labels "app.kubernetes.io/component" . }}{{ end -}}
{{- toJson $labels -}}
{{- end -}}

{{/* An object's name and labels. Takes (list $ COMPONENT), and perhaps more labels. */}}
{{- define "tercet.metadata" -}}
{{- $root := first . -}}
{{- $component := index . 1 -}}
{{- $labels := include "tercet.selector" (list $root $component) | fromJson -}}
{{- $_ := set $labels "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{- $_ := set $labels "app.kubernetes.io/version" $root.Chart.AppVersion -}}
{{- range slice . 2 }}{{ $_ := merge $labels . }}{{ end -}}
name: {{ include "tercet.name" $root }}{{ with $component }}-{{ . }}{{ end }}
namespace: {{ quote $root.Release.Namespace }}
labels: {{ toJson $labels }}
{{- end -}}

{{- define "tercet.image" -}}
{{- with .Values.image -}}
{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}{{ with .digest }}@{{ . }}{{ end }}
{{- end -}}
{{- end -}}

{{/*
Each Deployment's options by its name, as JSON, with all layers of values merged. `command` is its tercet command,
and `settings` its whole --config file.
*/}}
{{- define "tercet.components" -}}
{{- $values := .Values -}}
{{- $settings := $values.settings | default dict -}}

{{- /* Pods that differ in any of these do not find each other, so an upgrade never pairs old with new. */ -}}
{{- $shared := pick $settings "revision" "dtype" "quantization" "kv_cache_dtype" "load_format" "served_model_name" "max_model_len" -}}
{{- $cluster := list (include "tercet.image" .) $values.model $shared | toJson | sha256sum | trunc 12 -}}
{{- $own := dict
      "model" $values.model
      "cluster_name" $cluster
      "ray_address" (printf "%s-head.%s.svc:6379" (include "tercet.name" .) .Release.Namespace)
      "internal_ports" 7100
      "probe_port" 8081 -}}

{{- $all := dict -}}
{{- $encodes := false -}}
{{- range $name, $pool := $values.pools -}}
  {{- if dig "enabled" true $pool -}}
    {{- $c := mergeOverwrite (dict "command" "worker") (deepCopy $values.pods) (deepCopy $values.workers) $pool -}}
    {{- $_ := set $c "settings" (mergeOverwrite (deepCopy $settings) ($c.settings | default dict) $own) -}}
    {{- if eq $c.roles "e" }}{{ $_ := unset $c.settings "tensor_parallel" }}{{ end -}}
    {{- $encodes = or $encodes (and (contains "e" $c.roles) (or $c.replicas $c.autoscaling.enabled)) -}}
    {{- $_ := set $all $name $c -}}
  {{- end -}}
{{- end -}}

{{- $fronts := dict
      "router" (dict "host" "0.0.0.0" "grpc_port" 50051 "workers" (empty $encodes | ternary "pd" "epd"))
      "gateway" (dict "host" "0.0.0.0" "port" 8000) -}}
{{- range $name, $listen := $fronts -}}
  {{- $c := mergeOverwrite (dict "command" $name) (deepCopy $values.pods) (get $values $name) -}}
  {{- $_ := set $c "settings" (mergeOverwrite (deepCopy $settings) $own $listen) -}}
  {{- $_ := set $all $name $c -}}
{{- end -}}

{{- /* The head is told nothing of the model, so that a change of model or settings leaves it running. */ -}}
{{- $head := dict "command" "head" "replicas" 1 "startupSeconds" 600 -}}
{{- $_ := set $head "settings" (merge (dict "ray_port" 6379) (pick $own "internal_ports" "probe_port") (pick $settings "log_format" "log_level")) -}}
{{- $_ := set $all "head" (mergeOverwrite $head (deepCopy $values.pods) ($values.head | default dict)) -}}
{{- toJson $all -}}
{{- end -}}

{{/* What the Deployments' pods and the test's have in common. Takes (list $ OPTIONS). */}}
{{- define "tercet.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false {{- /* A Service would otherwise put variables such as TERCET_PORT=tcp://... in each pod. */}}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick (last .) "securityContext" "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" "serviceAccountName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end -}}

{{/* What all containers have in common. Takes (list $ RDMA). */}}
{{- define "tercet.container" -}}
image: {{ include "tercet.image" (first .) | quote }}
imagePullPolicy: {{ (first .).Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- if last . }}
    add: [IPC_LOCK]
    {{- end }}
{{- end -}}

{{/* A list of variables from a map of texts and sources. Kubernetes expands $(NAME) in a text, unless $ is doubled. */}}
{{- define "tercet.env" -}}
{{- range $name, $value := . }}
- name: {{ quote $name }}
  {{- if kindIs "map" $value }}
  valueFrom: {{ toJson $value }}
  {{- else }}
  value: {{ replace "$" "$$" $value | include "tercet.json" }}
  {{- end }}
{{- end }}
{{- end -}}
