# Encoders apart from workers that both prefill and decode. Only embeddings cross the network, so it needs no RDMA.
model: Qwen/Qwen3-VL-8B-Instruct

modelCache:
  claim: {size: 100Gi}

pools:
  encode: {replicas: 1}
  prefill: {enabled: false}
  decode: {enabled: false}
  language: {roles: pd, replicas: 3}
