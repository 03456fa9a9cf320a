{{- /* The head, the routers, the gateways and each pool: a ConfigMap and a Deployment. */ -}}
{{- $release := include "tercet.name" . }}
{{- range $name, $c := include "tercet.components" . | fromJson }}
{{- $selector := include "tercet.selector" (list $ $name) }}
{{- $isHead := eq $c.command "head" }}
{{- $isPublic := has $c.command (list "router" "gateway") }}
{{- $readsModel := has $c.command (list "router" "worker") }}
{{- $files := $isHead | ternary dict ($.Values.files | default dict) }}
{{- $rdma := dig "rdma" "resource" "" $c }}

{{- $env := dict "POD_IP" (dict "fieldRef" (dict "fieldPath" "status.podIP")) "HOME" "/tmp" "USER" "tercet" }}
{{- $secrets := dict "TERCET_SECRET" ($.Values.secrets.cluster.name | empty | ternary (dict "name" $release "key" "secret") $.Values.secrets.cluster) }}
{{- if $isPublic }}
  {{- $_ := set $secrets "TERCET_API_KEY" $.Values.secrets.apiKey }}
{{- end }}
{{- if $readsModel }}
  {{- $_ := set $secrets "HF_TOKEN" $.Values.secrets.hubToken }}
  {{- $_ := set $env "HF_HOME" "/var/cache/tercet" }}
{{- end }}
{{- range $variable, $secret := $secrets }}
  {{- if $secret.name }}{{ $_ := set $env $variable (dict "secretKeyRef" $secret) }}{{ end }}
{{- end }}
{{- if $files }}
  {{- $_ := set $env "PYTHONPATH" "/etc/tercet/files" }}
{{- end }}

{{- $limits := dict }}
{{- if $c.gpuResource }}
  {{- $_ := set $limits $c.gpuResource ($c.settings.tensor_parallel | default 1) }}
  {{- $_ := set $c "tolerations" (append ($c.tolerations | default list) (dict "key" $c.gpuResource "operator" "Exists" "effect" "NoSchedule")) }}
{{- end }}
{{- if $rdma }}
  {{- $_ := set $limits $rdma $c.rdma.count }}
{{- end }}
{{- if $limits }}
  {{- $_ := set $env "LD_LIBRARY_PATH" "/usr/local/nvidia/lib64" }}{{/* where some clouds mount the driver */}}
  {{- $_ := set $c "resources" (mergeOverwrite (dict "limits" $limits) ($c.resources | default dict)) }}
{{- end }}
{{- range $variable, $value := $c.env }}{{ $_ := set $env $variable $value }}{{ end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tercet.metadata" (list $ $name) | nindent 2 }}
data:
  config.yaml: |
    {{ include "tercet.json" $c.settings }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tercet.metadata" (list $ $name) | nindent 2 }}
spec:
  {{- if not (dig "autoscaling" "enabled" false $c) }}
  replicas: {{ int $c.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $c.startupSeconds 3600 }}
  strategy:
    {{- if $isHead }}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {{ toJson $c.rollingUpdate }}
    {{- end }}
  selector:
    matchLabels: {{ $selector }}
  template:
    metadata:
      labels: {{ merge (fromJson $selector) ($c.labels | default dict) | toJson }}
      {{- $checksum := dict "checksum/config" (list $c.settings $files | toJson | sha256sum) }}
      annotations: {{ merge $checksum ($c.annotations | default dict) | include "tercet.json" }}
    spec:
      {{- include "tercet.pod" (list $ $c) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add (dig "drain_timeout" 30 $c.settings | ceil) 20 }}
      {{- if $isPublic }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ $selector }}
      {{- end }}
      containers:
        - name: tercet
          {{- include "tercet.container" (list $ $rdma) | nindent 10 }}
          {{- if $rdma }}
          {{- /* deploy/Dockerfile says why IPC_LOCK needs this. Starting it clears LD_LIBRARY_PATH. */}}
          command: [with-ipc-lock, --inh-caps=+ipc_lock, --ambient-caps=+ipc_lock, env, "LD_LIBRARY_PATH=$(LD_LIBRARY_PATH)", tercet]
          {{- else }}
          command: [tercet]
          {{- end }}
          args:
            - {{ $c.command }}
            - --config=/etc/tercet/config/config.yaml
            - --node-address=$(POD_IP)
            {{- with $c.roles }}
            - --roles={{ . }}
            {{- end }}
          env:
            {{- include "tercet.env" $env | trim | nindent 12 }}
          ports:
            - {name: probes, containerPort: 8081}
            {{- range $port, $setting := dict "http" "port" "grpc" "grpc_port" "ray" "ray_port" }}
            {{- with get $c.settings $setting }}
            - {name: {{ $port }}, containerPort: {{ . }}}
            {{- end }}
            {{- end }}
          startupProbe:
            httpGet: {path: /started, port: probes}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ divf $c.startupSeconds 2 | ceil | int }}
          readinessProbe:
            httpGet: {path: /ready, port: probes}
            periodSeconds: 2
            timeoutSeconds: 2
            {{- /* Under load, a slow answer is no reason to take a pod out. */}}
            failureThreshold: 5
          livenessProbe:
            httpGet: {path: /live, port: probes}
            periodSeconds: 10
            timeoutSeconds: 5
            {{- /* Tercet replaces a frozen process itself within twice freeze_timeout, and gets the first try. */}}
            failureThreshold: {{ add (divf (dig "freeze_timeout" 30 $c.settings) 5 | ceil) 4 }}
          {{- if $isPublic }}
          lifecycle:
            preStop:
              {{- /* It goes on listening until the Service has stopped sending to it. */}}
              exec: {command: [sleep, "5"]}
          {{- end }}
          resources: {{ toJson ($c.resources | default dict) }}
          volumeMounts:
            - {name: config, mountPath: /etc/tercet/config, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
            {{- if $readsModel }}
            - {name: model-cache, mountPath: /var/cache/tercet}
            {{- end }}
            {{- if $files }}
            - {name: files, mountPath: /etc/tercet/files, readOnly: true}
            {{- end }}
            {{- range $c.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ $release }}-{{ $name }}}
        - name: tmp
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ $c.sharedMemory | default "1Gi" | toJson }}}
        {{- if $readsModel }}
        {{- $cache := $.Values.modelCache.volume | default (dict "emptyDir" dict) }}
        {{- if $.Values.modelCache.claim.size }}
          {{- $cache = dict "persistentVolumeClaim" (dict "claimName" $release) }}
        {{- end }}
        - {{ merge (dict "name" "model-cache") $cache | toJson }}
        {{- end }}
        {{- if $files }}
        - name: files
          configMap: {name: {{ $release }}}
        {{- end }}
        {{- range $c.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
