"""A release's life, against a real API server."""

import base64

import pytest

from tests.support.chart import CHART, EXAMPLES, HelmError, render
from tests.support.control_plane import control_plane, eventually

MODEL = "Qwen/Qwen3-VL-8B-Instruct"
COMPONENT = "app.kubernetes.io/component"
RESOURCES = {
    None: ["pods", "services", "configmaps", "secrets", "persistentvolumeclaims"],
    "apps/v1": ["deployments", "replicasets"],
    "policy/v1": ["poddisruptionbudgets"],
    "autoscaling/v2": ["horizontalpodautoscalers"],
    "networking.k8s.io/v1": ["networkpolicies", "ingresses"],
}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("control-plane")) as plane:
        yield plane


def pods(plane, namespace):
    return sorted(pod["metadata"]["labels"][COMPONENT] for pod in plane.all(namespace, "pods").values())


def deployments(plane, namespace):
    found = plane.all(namespace, "deployments", "apps/v1").values()
    return {deployment["metadata"]["labels"][COMPONENT]: deployment["spec"] for deployment in found}


def everything(plane, namespace):
    kinds = [(resource, group) for group, resources in RESOURCES.items() for resource in resources]
    return [(resource, name) for resource, group in kinds for name in plane.all(namespace, resource, group)]


def test_a_release_installs_upgrades_and_uninstalls_under_the_strictest_pod_security(plane):
    space = plane.namespace("serving", "restricted")
    plane.helm("install", "tercet", CHART, "--namespace", space, "--set", f"model={MODEL}")
    expected = ["decode", "encode", "gateway", "gateway", "head", "prefill", "router", "router"]
    eventually(lambda: pods(plane, space) == expected)
    [test] = render("--namespace", space, model=MODEL).all("Pod").values()
    assert plane.call(f"/api/v1/namespaces/{space}/pods?dryRun=All&fieldValidation=Strict", test)["kind"] == "Pod"
    before, secret = deployments(plane, space), plane.all(space, "secrets")["tercet"]["data"]
    assert len(base64.b64decode(secret["secret"])) >= 32

    def restarted_by(*flags):
        nonlocal before
        plane.helm("upgrade", "tercet", CHART, "--namespace", space, "--reuse-values", *flags)
        old, before = before, deployments(plane, space)
        return {name for name in before.keys() & old.keys() if before[name]["template"] != old[name]["template"]}

    assert restarted_by("--set", "pools.decode.replicas=3,pools.encode.enabled=false") == {"router"}
    eventually(lambda: (pods(plane, space).count("decode"), pods(plane, space).count("encode")) == (3, 0))
    assert restarted_by("--set", "pools.prefill.settings.tensor_parallel=2") == {"prefill"}
    assert restarted_by("--set", "model=Qwen/Qwen3-8B") == {"decode", "gateway", "prefill", "router"}
    assert plane.all(space, "secrets")["tercet"]["data"] == secret

    plane.helm("rollback", "tercet", "1", "--namespace", space)
    assert deployments(plane, space)["encode"]["replicas"] == deployments(plane, space)["decode"]["replicas"] == 1
    plane.helm("uninstall", "tercet", "--namespace", space)
    eventually(lambda: not everything(plane, space))


def test_an_upgrade_leaves_the_size_that_an_autoscaler_chose(plane):
    space = plane.namespace("scaled", "restricted")
    values = {"model": MODEL, "workers": {"autoscaling": {"enabled": True}}}
    plane.helm("install", "tercet", CHART, "--namespace", space, **values)
    scale = f"/apis/apps/v1/namespaces/{space}/deployments/tercet-decode/scale"
    plane.call(scale, {"spec": {"replicas": 3}}, "PATCH")
    plane.helm("upgrade", "tercet", CHART, "--namespace", space, **values, settings={"max_requests": 64})
    assert deployments(plane, space)["decode"]["replicas"] == 3


def test_the_examples_and_every_option_install_side_by_side(plane):
    for kind in ("ServiceMonitor", "PrometheusRule"):  # without the operator's schemas
        names = {"kind": kind, "plural": f"{kind.lower()}s"}
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        versions = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
        spec = {"group": "monitoring.coreos.com", "scope": "Namespaced", "names": names, "versions": versions}
        metadata = {"name": f"{names['plural']}.monitoring.coreos.com"}
        plane.call("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", {"metadata": metadata, "spec": spec})
    space = plane.namespace("examples", "privileged")
    for example in EXAMPLES:
        plane.helm("install", example.stem, CHART, "--namespace", space, "--values", example)
    plane.helm(
        *("install", "8b.a-release-name-that-is-as-long-as-helm-permits-ok", CHART, "--namespace", space),
        model="/models/qwen",
        files={"chat.jinja": "{{ messages }}"},
        image={"repository": "registry.example:5000/tercet", "digest": f"sha256:{'0' * 64}", "pullSecrets": ["pull"]},
        secrets={"apiKey": {"name": "keys"}, "hubToken": {"name": "hub"}, "cluster": {"name": "own"}},
        modelCache={"volume": {"hostPath": {"path": "/var/models"}}},
        pods={
            "labels": {"team": "search"},
            "env": {"OTEL_EXPORTER_OTLP_HEADERS": {"secretKeyRef": {"name": "keys", "key": "otlp"}}},
            "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
            "volumeMounts": [{"name": "models", "mountPath": "/models"}],
            "nodeSelector": {"kubernetes.io/arch": "amd64"},
        },
        router={"autoscaling": {"enabled": True}},
        pools={"a-pool-with-20-chars": {"roles": "pd", "autoscaling": {"enabled": True, "targets": {"decode": 0.5}}}},
        service={"type": "LoadBalancer", "port": 80},
        ingress={"enabled": True, "className": "traefik", "host": "llm.example", "tlsSecret": "llm"},
        networkPolicy={"allowFrom": [{"namespaceSelector": {"matchLabels": {"team": "search"}}}]},
    )
    wanted = sum(each["spec"]["replicas"] for each in plane.all(space, "deployments", "apps/v1").values())
    eventually(lambda: len(pods(plane, space)) == wanted)
    [rules] = plane.all(space, "prometheusrules", "monitoring.coreos.com/v1").values()
    assert rules["spec"]["groups"]


def test_the_api_server_refuses_a_misspelt_key_that_the_schema_passes_on(plane):
    with pytest.raises(HelmError, match="efect"):
        plane.helm("install", "misspelt", CHART, model=MODEL, head={"tolerations": [{"key": "a", "efect": "b"}]})
