{{- /* `helm test`: every role has a ready worker, and a request through the gateway is answered. */ -}}
{{- $release := include "tercet.name" . }}
{{- $env := dict
      "TERCET_ADDRESS" (printf "%s-router.%s.svc:50051" $release .Release.Namespace)
      "URL" (printf "http://%s-gateway.%s.svc:%d/v1" $release .Release.Namespace (int .Values.service.port)) }}
{{- if .Values.secrets.apiKey.name }}
  {{- $_ := set $env "TERCET_API_KEY" (dict "secretKeyRef" .Values.secrets.apiKey) }}
{{- end }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "tercet.metadata" (list . "test" (.Values.pods.labels | default dict)) | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "tercet.pod" (list . .Values.pods) | nindent 2 }}
  restartPolicy: Never
  activeDeadlineSeconds: 600
  initContainers:
    - name: status
      {{- include "tercet.container" (list . false) | nindent 6 }}
      command: [tercet, status]
      env:
        {{- include "tercet.env" $env | trim | nindent 8 }}
      resources: &small {requests: {cpu: 100m, memory: 256Mi}, limits: {cpu: 1, memory: 512Mi}}
  containers:
    - name: request
      {{- include "tercet.container" (list . false) | nindent 6 }}
      command:
        - python
        - -c
        - |
          import json, os, urllib.request

          def call(path, body=None):
              key = os.environ.get("TERCET_API_KEY", "none").strip()
              headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
              request = urllib.request.Request(os.environ["URL"] + path, body and json.dumps(body).encode(), headers)
              return json.load(urllib.request.urlopen(request, timeout=240))

          model = call("/models")["data"][0]["id"]
          beams = {"use_beam_search": True, "best_of": 2}
          reply = call("/completions", {"model": model, "prompt": "Once upon a time", "max_tokens": 8, **beams})
          print(json.dumps(reply))
          assert reply["usage"]["completion_tokens"] > 0
      env:
        {{- include "tercet.env" $env | trim | nindent 8 }}
      resources: *small
