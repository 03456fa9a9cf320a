# One worker with all three roles, on one GPU.
model: Qwen/Qwen3-VL-8B-Instruct

router: {replicas: 1}
gateway: {replicas: 1}

pools:
  encode: {enabled: false}
  prefill: {enabled: false}
  decode: {enabled: false}
  joint: {roles: epd}
