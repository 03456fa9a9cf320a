# docs/kubernetes.md explains these. values.schema.json refuses any key that it does not know.

# A Hugging Face name, or a folder in one of pods.volumes. Required.
model: ""

# The settings of `tercet serve --help`, spelt as in a --config file. The chart sets addresses and ports itself.
settings:
  log_format: json
  lease_timeout: 300 # without RDMA, a burst of long prompts can take minutes to reach decode

# Text files by name, which every pod finds in /etc/tercet/files: a chat template, a logits processor's module.
files: {}

# No image is published: build deploy/Dockerfile and push it.
image:
  repository: tercet
  tag: "" # default: the chart's appVersion
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Secrets that exist in the release's namespace.
secrets:
  apiKey: {name: "", key: api-key}
  hubToken: {name: "", key: token}
  cluster: {name: "", key: secret} # what the pods show each other; without a name, the chart makes one

# Lets an ingress or an external Service go without an API key.
allowAnonymous: false

# Where downloads are kept. By default each pod has its own, for as long as it lives.
modelCache:
  volume: {} # any volume source, such as persistentVolumeClaim: {claimName: models}
  claim: # or, with a size, a claim of the release's own
    size: ""
    storageClass: ""
    accessMode: ReadWriteMany

# For every pod. Each key can be given again under head, router, gateway, workers or one pool.
# Maps are merged, and lists replaced.
pods:
  annotations: {}
  labels: {}
  env: {} # NAME: text, or NAME: {secretKeyRef: ...} and the like
  resources: {}
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""
  serviceAccountName: ""
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}

head:
  resources:
    requests: {cpu: 500m, memory: 1536Mi}

router:
  replicas: 2
  maxUnavailable: 1 # the disruption budget
  rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  startupSeconds: 600
  resources:
    requests: {cpu: 1, memory: 3Gi}
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 8, cpuPercent: 60}

gateway:
  replicas: 2
  maxUnavailable: 1
  rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  startupSeconds: 600
  resources:
    requests: {cpu: 1, memory: 2Gi}
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 8, cpuPercent: 60}

# For every pool. Each key can be given again in one pool.
workers:
  replicas: 1
  maxUnavailable: 1
  # An old pod makes way, so a rollout needs no spare GPU. With spare ones, maxUnavailable: 0 keeps the capacity.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 1}
  startupSeconds: 3600 # to download and load the model
  settings: {} # those that may differ between pools, such as tensor_parallel and kv_cache_tokens
  gpuResource: nvidia.com/gpu # a pod asks for one a rank; "" serves on CPUs
  rdma: {resource: "", count: 1} # such as rdma/ib
  sharedMemory: 4Gi
  resources:
    requests: {cpu: 4, memory: 16Gi}
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    scaleDownSeconds: 600
    targets: {encoder: 2, prefill: 2, decode: 700m} # tercet_pool_demand for each worker

# Any names. Roles are e (encode), p (prefill) and d (decode), alone or together.
pools:
  encode: {roles: e}
  prefill: {roles: p}
  decode: {roles: d}

# The HTTP API.
service:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

networkPolicy:
  enabled: true
  allowFrom: [] # the peers that may reach HTTP, gRPC and the metrics; none listed means any

monitoring:
  serviceMonitor: {enabled: false, labels: {}, interval: 15s}
  alerts: {enabled: false, labels: {}}
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}
