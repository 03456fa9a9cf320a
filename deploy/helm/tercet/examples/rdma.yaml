# Three pools on 13 to 22 GPUs. KV pages cross RDMA, from prefill workers of two ranks to decode workers of four.
# It needs an RDMA device plugin, the Prometheus Operator, and an adapter that serves tercet_pool_demand.
model: Qwen/Qwen3-VL-32B-Instruct

settings:
  max_model_len: 32768
  drain_timeout: 120

modelCache:
  claim: {size: 200Gi}

workers:
  rdma: {resource: rdma/ib} # the name that your device plugin advertises
  sharedMemory: 16Gi
  resources:
    requests: {cpu: 16, memory: 96Gi}

pools:
  encode:
    autoscaling: {enabled: true, minReplicas: 1, maxReplicas: 2}
    resources:
      requests: {cpu: 8, memory: 24Gi}
  prefill:
    settings: {tensor_parallel: 2}
    autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 4}
  decode:
    settings: {tensor_parallel: 4}
    autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 3}

monitoring:
  serviceMonitor: {enabled: true}
  alerts: {enabled: true}
  dashboard: {enabled: true}
