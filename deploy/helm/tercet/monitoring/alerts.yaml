# A Prometheus rule file. One installation is one pair of namespace and job. The thresholds suit a GPU.
groups:
  - name: tercet
    rules:
      - alert: TercetCannotServe
        expr: |
          count by (namespace, job) (tercet_router_ready or tercet_http_requests_total)
            unless max by (namespace, job) (tercet_router_ready) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No router of {{ $labels.job }} can serve a request.
          description: The routers are down, or lack a worker for some role. See /cluster and the workers' logs.

      - alert: TercetTargetDown
        expr: up == 0 and on (namespace, job) last_over_time(tercet_router_ready[1h])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Prometheus cannot scrape {{ $labels.instance }}.
          description: Its requests are missing from every figure. A gateway's /metrics needs the API key.

      - alert: TercetRequestsFail
        expr: |
          sum by (namespace, job) (rate(tercet_requests_total{status=~"INTERNAL|UNAVAILABLE"}[5m]))
            / sum by (namespace, job) (rate(tercet_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The routers fail {{ $value | humanizePercentage }} of their requests.
          description: The routers log each with its request_id, which leads to the worker's line.

      - alert: TercetGatewayErrors
        expr: |
          sum by (namespace, job) (rate(tercet_http_requests_total{code=~"500|503"}[5m]))
            / sum by (namespace, job) (rate(tercet_http_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The gateways answer {{ $value | humanizePercentage }} of their requests with 500 or 503.
          description: Unless TercetRequestsFail fires too, they cannot reach the routers, or routers are dying.

      - alert: TercetOverloaded
        expr: |
          sum by (namespace, job) (rate(tercet_requests_total{status="RESOURCE_EXHAUSTED"}[5m]))
            / sum by (namespace, job) (rate(tercet_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The routers turn away {{ $value | humanizePercentage }} of their requests.
          description: The queue is full. Grow the pool whose tercet_pool_demand is above its target.

      - alert: TercetRequestsHeld
        expr: sum by (namespace, job) (tercet_requests_held) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} requests wait for a worker to come back."
          description: A role has no ready worker. They fail after recovery_timeout.

      - alert: TercetSlowFirstToken
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, job, le) (rate(tercet_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in 20 waits {{ $value | humanizeDuration }} for its first token.
          description: tercet_stage_seconds shows in which stage.

      - alert: TercetSlowTokens
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, job, le) (rate(tercet_token_gap_seconds_bucket[5m]))) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in 20 gets a token only every {{ $value | humanizeDuration }}.
          description: Add decode workers. If they also prefill, split the roles or lower prefill_chunk.

      - alert: TercetPoolTooSmall
        expr: |
          sum by (namespace, job, pool) (tercet_pool_demand{pool="encoder"})
            / on (namespace, job) group_left count by (namespace, job) (tercet_worker_info{roles=~"e.*", state="ready"}) > 4
          or sum by (namespace, job, pool) (tercet_pool_demand{pool="prefill"})
            / on (namespace, job) group_left count by (namespace, job) (tercet_worker_info{roles=~".*p.*", state="ready"}) > 4
          or sum by (namespace, job, pool) (tercet_pool_demand{pool="decode"})
            / on (namespace, job) group_left count by (namespace, job) (tercet_worker_info{roles=~".*d", state="ready"}) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.pool }} pool has a demand of {{ $value | humanize }} a worker.
          description: Add workers to it, or raise the limit of its autoscaler.

      - alert: TercetPreempting
        expr: |
          sum by (namespace, job) (rate(tercet_retries_total{cause="preempted"}[5m]))
            / sum by (namespace, job) (rate(tercet_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests keep losing their KV pages, and are computed again.
          description: The decode pool is short of memory. Add workers, or lower max_requests.

      - alert: TercetRecoveringOften
        expr: |
          sum by (namespace, job, cause) (increase(tercet_retries_total{cause=~"worker_lost|transfer_failed"}[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Requests have been retried for {{ $labels.cause }} again and again for 20 minutes.
          description: Clients see only pauses. The routers' logs give each reason; tercet doctor checks the links.

      - alert: TercetWorkerMismatched
        expr: tercet_worker_info{state="mismatched"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.worker }} differs from the others, and gets no requests.
          description: The routers' logs name the field.
