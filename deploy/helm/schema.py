"""Writes the chart's values.schema.json, for `make schema`. The part under `settings` comes from Settings."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from pydantic.json_schema import GenerateJsonSchema

from tercet_common.settings import Settings

Schema = dict[str, Any]

SET_BY_CHART = {
    *("model", "workers", "cluster_name", "api_key", "tls_cert", "tls_key"),
    *("host", "port", "grpc_port", "ray_address", "ray_port", "node_address", "internal_ports", "probe_port"),
}
OF_A_POOL = {
    "tensor_parallel",
    "kv_cache_tokens",
    "prefill_chunk",
    "cuda_graphs",
    "drafts",
    "drain_timeout",
    "log_level",
}
"""The settings in which one pool may differ from the rest of the cluster."""


def record(**keys: Schema) -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": keys}


def mapping(values: Schema, names: Schema | None = None) -> Schema:
    return {"type": "object", "additionalProperties": values} | ({"propertyNames": names} if names else {})


def array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def matching(pattern: str) -> Schema:
    return {"type": "string", "pattern": f"^({pattern})$"}


def at_least(minimum: int) -> Schema:
    return {"type": "integer", "minimum": minimum}


def one_of(*words: str) -> Schema:
    return {"enum": list(words)}


class WithoutBlanks(GenerateJsonSchema):
    """Settings refuses blank text in a validator, which a schema would not show."""

    def str_schema(self, schema: Any) -> Schema:
        return {"pattern": r"\S"} | super().str_schema(schema)


def settings(names: Iterable[str]) -> Schema:
    fields = Settings.model_json_schema(schema_generator=WithoutBlanks)["properties"]
    fields["image_network"]["items"]["pattern"] = r"^\S+$"  # Helm does not know its format
    fields["logits_processor"]["additionalProperties"] = False  # a blank name
    return record(**{name: {key: fields[name][key] for key in fields[name].keys() - {"title"}} for name in names})


def require(schema: Schema, defaults: Any) -> Schema:
    """Helm deletes a key that is left without a value. Where that would lose a default, the key is required."""
    if "properties" not in schema or not defaults:
        return schema
    given = {key: value for key, value in defaults.items() if value not in ("", [], {}) and value is not False}
    kept = {key: value for key, value in given.items() if key not in ("settings", "resources")}
    properties = {key: require(inner, kept.get(key)) for key, inner in schema["properties"].items()}
    return schema | {"properties": properties} | ({"required": list(kept)} if kept else {})


TEXT: Schema = {"type": "string"}
FLAG: Schema = {"type": "boolean"}
KUBERNETES: Schema = {"type": "object"}
"""Passed on as it is, for the API server to check."""
TEXTS = mapping(TEXT)
NAME = matching("|[a-z0-9]([-a-z0-9.]*[a-z0-9])?")
KEY = matching("[-._a-zA-Z0-9]+")
RESOURCE = matching("|[-a-z0-9.]+/[-._a-zA-Z0-9]+")
QUANTITY = matching("[0-9]+(\\.[0-9]+)?(m|k|[KMGTP]i|[MGTP])?") | {"type": ["string", "number"], "minimum": 0}
BYTES = matching("[0-9]+(\\.[0-9]+)?[MGT]i?")
"""With a unit: a bare 16 would be 16 bytes."""
COUNT_OR_PERCENT = matching("[0-9]+%") | {"type": ["string", "integer"], "minimum": 0}
SECRET = record(name=NAME, key=KEY)

POD = {
    "annotations": TEXTS,
    "labels": TEXTS,
    "env": mapping({"type": ["string", "object"]}, KEY),
    "resources": record(requests=mapping(QUANTITY), limits=mapping(QUANTITY)),
    "volumes": array(KUBERNETES),
    "volumeMounts": array(KUBERNETES),
    "nodeSelector": TEXTS,
    "tolerations": array(KUBERNETES),
    "affinity": KUBERNETES,
    "priorityClassName": NAME,
    "runtimeClassName": NAME,
    "serviceAccountName": NAME,
    "securityContext": KUBERNETES,
}
REPLICATED = POD | {
    "replicas": at_least(0),
    "maxUnavailable": COUNT_OR_PERCENT,
    "rollingUpdate": record(maxSurge=COUNT_OR_PERCENT, maxUnavailable=COUNT_OR_PERCENT),
    "startupSeconds": at_least(1),
}
SCALING = {"enabled": FLAG, "minReplicas": at_least(1), "maxReplicas": at_least(1)}
FRONT = REPLICATED | {"autoscaling": record(**SCALING, cpuPercent=at_least(1))}
WORKER = REPLICATED | {
    "settings": settings(OF_A_POOL),
    "gpuResource": RESOURCE,
    "rdma": record(resource=RESOURCE, count=at_least(1)),
    "sharedMemory": BYTES,
    "autoscaling": record(
        **SCALING,
        scaleDownSeconds=at_least(0) | {"maximum": 3600},
        targets=record(encoder=QUANTITY, prefill=QUANTITY, decode=QUANTITY),
    ),
}
POOL = record(roles=one_of("e", "p", "d", "ep", "ed", "pd", "epd"), enabled=FLAG, **WORKER) | {"required": ["roles"]}
POOL_NAME = matching("[a-z]([-a-z0-9]{0,18}[a-z0-9])?") | {
    "not": one_of("head", "router", "gateway", "test", "dashboard")
}

VALUES = record(
    model=TEXT | {"description": Settings.model_fields["model"].description},
    settings=settings(Settings.model_fields.keys() - SET_BY_CHART),
    files=mapping(TEXT, KEY),
    image=record(
        repository=matching("[-._:/a-zA-Z0-9]+"),
        tag=matching("[-._a-zA-Z0-9]*"),
        digest=matching("|sha256:[0-9a-f]{64}"),
        pullPolicy=one_of("Always", "IfNotPresent", "Never"),
        pullSecrets=array(NAME),
    ),
    secrets=record(apiKey=SECRET, hubToken=SECRET, cluster=SECRET),
    allowAnonymous=FLAG,
    modelCache=record(
        volume=KUBERNETES | {"maxProperties": 1},
        claim=record(
            size={"anyOf": [one_of(""), BYTES]}, storageClass=NAME, accessMode=one_of("ReadWriteMany", "ReadWriteOnce")
        ),
    ),
    pods=record(**POD),
    head=record(**POD),
    router=record(**FRONT),
    gateway=record(**FRONT),
    workers=record(**WORKER),
    pools=mapping(POOL, POOL_NAME),
    service=record(
        type=one_of("ClusterIP", "NodePort", "LoadBalancer"), port=at_least(1) | {"maximum": 65535}, annotations=TEXTS
    ),
    ingress=record(
        enabled=FLAG, className=NAME, host=matching("(\\*\\.)?[-a-z0-9.]*"), tlsSecret=NAME, annotations=TEXTS
    ),
    networkPolicy=record(
        enabled=FLAG,
        allowFrom=array(record(podSelector=KUBERNETES, namespaceSelector=KUBERNETES, ipBlock=KUBERNETES)),
    ),
    monitoring=record(
        serviceMonitor=record(enabled=FLAG, labels=TEXTS, interval=matching("[0-9]+[sm]")),
        alerts=record(enabled=FLAG, labels=TEXTS),
        dashboard=record(enabled=FLAG, labels=TEXTS),
    ),
)
VALUES["properties"]["global"] = KUBERNETES  # Helm gives it to a chart that is part of another
FILE = Path(__file__).parent / "tercet" / "values.schema.json"
WHOLE = require(VALUES, yaml.safe_load(FILE.with_name("values.yaml").read_bytes()))
CONTENT = json.dumps({"$schema": "http://json-schema.org/draft-07/schema#"} | WHOLE, indent=1, sort_keys=True) + "\n"

if __name__ == "__main__":
    FILE.write_text(CONTENT)
