"""What the chart renders."""

import json
import random
import runpy
import tomllib

import pytest
import yaml

from tercet.config import make_settings, read_config
from tercet_common.settings import Settings
from tests.support.chart import CHART, EXAMPLES, HelmError, expand, helm, render, selects

MODEL = "Qwen/Qwen3-VL-8B-Instruct"
POOLS = ("encode", "prefill", "decode")
SCHEMA = runpy.run_path(CHART.parent / "schema.py")


@pytest.fixture(scope="module")
def default():
    return render(model=MODEL)


@pytest.fixture(scope="module")
def rdma():
    return render("--values", CHART / "examples" / "rdma.yaml", secrets={"apiKey": {"name": "keys"}})


@pytest.fixture
def settings_of(tmp_path):
    def read(manifests, component):
        (tmp_path / "config.yaml").write_text(manifests.config(component))
        return make_settings(read_config(tmp_path / "config.yaml"))

    return read


def variables(container):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in container["env"]}


def test_the_schema_is_current():
    assert SCHEMA["FILE"].read_text() == SCHEMA["CONTENT"], "Run: make schema"
    assert Settings.model_fields.keys() >= SCHEMA["SET_BY_CHART"]


def test_the_chart_has_the_version_of_the_package():
    version = tomllib.loads((CHART.parents[2] / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


@pytest.mark.parametrize("flags", [[], *(["--values", example] for example in EXAMPLES)], ids=str)
def test_the_chart_passes_a_strict_lint(flags):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, *flags)


@pytest.mark.parametrize(
    ("assignment", "named"),
    [
        ("model=", "Name a model"),
        ("modle=x", "modle"),
        ("settings.max_model_length=100", "max_model_length"),
        ("settings.max_model_len=1", "max_model_len"),
        ("settings.dtype=half", "dtype"),
        ("settings.api_key=open", "api_key"),
        ("settings.port=80", "port"),
        ("settings.cors_origin[0]=", "cors_origin"),
        ("settings.image_network[0]=", "image_network"),
        ("settings.logits_processor.ban= ", "logits_processor"),
        ("settings.logits_processor. =a:b", "logits_processor"),
        ("pools.decode.replica=3", "replica"),
        ("pools.decoder.replicas=3", "pools/decoder.*roles"),
        ("pools.decode.roles=x", "roles"),
        ("pools.decode.settings.dtype=float32", "dtype"),
        ("pools.router.roles=d", "router"),
        ("pools.decode.enabled=false", "No pool decodes"),
        ("workers.resources.limit.cpu=1", "limit"),
        ("workers.sharedMemory=16", "sharedMemory"),
        ("workers.autoscaling.enabled=true,workers.autoscaling.minReplicas=5", "minReplicas"),
        ("workers.replicas=null", "replicas"),
        ("workers.gpuResource=null", "gpuResource"),
        ("gateway.rollingUpdate.maxUnavailable=null", "maxUnavailable"),
        ("networkPolicy=null", "networkPolicy"),
        ("image.tag=1", "tag"),
        ("modelCache.claim.size=1Gi,modelCache.volume.hostPath.path=/a", "not both"),
        ("ingress.enabled=true,ingress.host=llm.example", "no key"),
        ("service.type=LoadBalancer", "no key"),
        ("ingress.enabled=true,allowAnonymous=true", "ingress.host"),
        ("networkPolicy.allowFrom[0].namespaceSelecter.matchLabels.a=b", "namespaceSelecter"),
    ],
)
def test_a_wrong_value_is_refused_by_name(assignment, named):
    with pytest.raises(HelmError, match=named):
        render("--set", assignment, model=MODEL)


def test_keys_that_are_left_without_a_value_and_have_no_default_change_nothing():
    def blanks(values):
        inner = {key: blanks(value) for key, value in values.items() if type(value) is dict}
        inner |= {key: None for key, value in values.items() if value in ("", [], {}) or value is False}
        return {key: value for key, value in inner.items() if value != {}}

    given = {"model": MODEL, "secrets": {"cluster": {"name": "own"}}}
    blank = blanks(yaml.safe_load((CHART / "values.yaml").read_text()))
    assert render(**blank | given).objects == render(**given).objects
    assert "log_format" not in render(model=MODEL, settings=None).config("decode")


def test_every_setting_reaches_the_pods_as_it_was_given(settings_of):
    expected = Settings(model=MODEL, max_request_bytes=1 << 40, lease_timeout=0.25, image_network=["10.0.0.0/8"])
    given = expected.model_dump(mode="json", exclude=SCHEMA["SET_BY_CHART"])
    manifests = render(model=MODEL, settings=given, pools={"decode": {"settings": {"drafts": False}}})
    for component in ("gateway", "router", *POOLS):
        found = settings_of(manifests, component).model_dump(mode="json", exclude=SCHEMA["SET_BY_CHART"])
        assert found == given | {"drafts": component != "decode"}


PIECES = [
    "\n---\nkind: Pod\n",
    "{{ fail 1 }}",
    "$(POD_IP)",
    "$$",
    "<no value>",
    ": ",
    " #",
    "*a",
    "&a",
    "!!",
    "%s",
    "- ",
]
PIECES += [*"'\"\\\n\t\r\x85\u2028\x7fé猫🙂},`"]
SHUFFLED = ["".join(random.Random(seed).sample(PIECES, len(PIECES))) for seed in range(4)]


@pytest.mark.parametrize("text", [*SHUFFLED, "null", "0123", "yes", "--help"], ids=range(8))
def test_any_text_stays_text(text, settings_of):
    label = text.translate(dict.fromkeys([0x7F, 0x85]))
    manifests = render(
        model=text,
        settings={"served_model_name": text, "cors_origin": [text], "logits_processor": {text: text}},
        files={"chat.jinja": text},
        pods={"env": {"TEXT": text}, "annotations": {"a": text}, "labels": {"a": label}, "nodeSelector": {"a": label}},
        service={"annotations": {"a": text}},
    )
    assert manifests.all("Pod").keys() == {"tercet-test"}
    assert manifests.all("ConfigMap")["tercet"]["data"] == {"chat.jinja": text}
    assert manifests.all("Service")["tercet-gateway"]["metadata"]["annotations"] == {"a": text}
    settings, template = settings_of(manifests, "decode"), manifests.templates()["decode"]
    assert (settings.model, settings.name, settings.cors_origin) == (text, text, [text])
    assert settings.logits_processor == {text: text}
    assert expand(variables(manifests.container("decode"))["TEXT"], {"POD_IP": "10.0.0.1"}) == text
    metadata = template["metadata"]
    assert metadata["annotations"]["a"] == text
    assert metadata["labels"]["a"] == template["spec"]["nodeSelector"]["a"] == label


def test_no_service_puts_variables_in_a_pod_and_shared_memory_is_never_the_default_64_mb(default):
    [test] = default.all("Pod").values()
    assert test["spec"]["enableServiceLinks"] is False
    for component in default.templates():
        pod = default.pod(component)
        assert pod["enableServiceLinks"] is False
        [name] = [m["name"] for m in default.container(component)["volumeMounts"] if m["mountPath"] == "/dev/shm"]
        [memory] = [volume["emptyDir"] for volume in pod["volumes"] if volume["name"] == name]
        assert memory == {"medium": "Memory", "sizeLimit": "4Gi" if component in POOLS else "1Gi"}


def test_a_worker_gets_a_gpu_for_each_rank_and_an_encoder_has_one_rank(default, rdma):
    def gpus(manifests):
        limits = {name: manifests.container(name)["resources"].get("limits", {}) for name in manifests.templates()}
        return {name: each["nvidia.com/gpu"] for name, each in limits.items() if "nvidia.com/gpu" in each}

    assert gpus(default) == {"encode": 1, "prefill": 1, "decode": 1}
    assert gpus(rdma) == {"encode": 1, "prefill": 2, "decode": 4}
    manifests = render(model=MODEL, settings={"tensor_parallel": 8}, pools={"prefill": {"gpuResource": ""}})
    assert gpus(manifests) == {"encode": 1, "decode": 8}


def test_only_workers_with_rdma_may_lock_memory(default, rdma):
    for manifests, with_rdma in ((default, ()), (rdma, POOLS)):
        for component in manifests.templates():
            container = manifests.container(component)
            added = {"add": ["IPC_LOCK"]} if component in with_rdma else {}
            assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]} | added
            assert ("rdma/ib" in container["resources"].get("limits", {})) == (component in with_rdma)


def test_each_secret_reaches_only_the_pods_that_need_it():
    secrets = {"apiKey": {"name": "keys"}, "hubToken": {"name": "hub"}, "cluster": {"name": "own", "key": "word"}}
    manifests = render(model=MODEL, secrets=secrets)

    def holders(variable, name, key):
        source = {"secretKeyRef": {"name": name, "key": key}}
        return {each for each in manifests.templates() if variables(manifests.container(each)).get(variable) == source}

    assert holders("TERCET_SECRET", "own", "word") == {"head", "router", "gateway", *POOLS}
    assert holders("TERCET_API_KEY", "keys", "api-key") == {"router", "gateway"}
    assert holders("HF_TOKEN", "hub", "token") == {"router", *POOLS}
    assert not manifests.all("Secret")


def test_outsiders_reach_only_the_apis_and_the_metrics(default):
    policies = [policy["spec"] for policy in default.all("NetworkPolicy").values()]
    insiders = [template["metadata"]["labels"] for template in default.templates().values()]
    stranger = render(release="other", model=MODEL).templates()["decode"]["metadata"]["labels"]

    def open_ports(source, target):
        applying = [policy for policy in policies if selects(policy["podSelector"]["matchLabels"], target)]
        assert applying
        return {
            port["port"]
            for rule in (rule for policy in applying for rule in policy["ingress"])
            if "from" not in rule or any(selects(peer["podSelector"]["matchLabels"], source) for peer in rule["from"])
            for port in rule.get("ports", [{"port": "all"}])
        }

    for target in insiders:
        public = {"gateway": {8000}, "router": {50051, 8081}}.get(target["app.kubernetes.io/component"], set())
        assert open_ports(stranger, target) == public
        assert all("all" in open_ports(source, target) for source in insiders)


def test_kubernetes_waits_for_tercet_to_drain_and_to_replace_a_frozen_process():
    manifests = render(model=MODEL, settings={"drain_timeout": 100.5, "freeze_timeout": 200})
    for component in ("gateway", "router", *POOLS):
        assert manifests.pod(component)["terminationGracePeriodSeconds"] >= 100.5 + 5 + 15
        probe = manifests.container(component)["livenessProbe"]
        assert probe["periodSeconds"] * (probe["failureThreshold"] - 1) > 2 * 200
        budget = manifests.all("PodDisruptionBudget")[f"tercet-{component}"]["spec"]
        assert selects(budget["selector"]["matchLabels"], manifests.templates()[component]["metadata"]["labels"])


def test_each_pool_scales_on_the_demand_for_its_own_roles():
    pools = {"joint": {"roles": "pd"}, "encode": {"autoscaling": {"enabled": False}}}
    manifests = render(model=MODEL, workers={"autoscaling": {"enabled": True}}, pools=pools)
    signals = {
        scaler["spec"]["scaleTargetRef"]["name"]: {
            each["external"]["metric"]["selector"]["matchLabels"]["pool"]: each["external"]["target"]["averageValue"]
            for each in scaler["spec"]["metrics"]
        }
        for scaler in manifests.all("HorizontalPodAutoscaler").values()
    }
    prefill, decode = {"prefill": "2"}, {"decode": "700m"}
    assert signals == {"tercet-prefill": prefill, "tercet-decode": decode, "tercet-joint": prefill | decode}


def test_only_pods_that_can_work_together_share_a_cluster_name(default, settings_of):
    def name(manifests):
        [name] = {settings_of(manifests, component).cluster_name for component in ("gateway", "router", *POOLS)}
        return name

    assert name(render(model=MODEL, settings={"max_requests": 5})) == name(default)
    settings = [{"settings": {"dtype": "float32"}}, {"settings": {"revision": "v2"}}]
    for change in ({"model": "other"}, {"image": {"tag": "next"}}, *settings):
        assert name(render(**{"model": MODEL} | change)) != name(default)


def test_the_alerts_and_the_dashboard_ship_unchanged_and_the_monitor_has_the_key(rdma):
    alerts, dashboard = ((CHART / "monitoring" / file).read_text() for file in ("alerts.yaml", "dashboard.json"))
    assert rdma.all("PrometheusRule")["tercet"]["spec"] == yaml.safe_load(alerts)
    assert json.loads(rdma.all("ConfigMap")["tercet-dashboard"]["data"]["tercet.json"]) == json.loads(dashboard)
    endpoints = rdma.all("ServiceMonitor")["tercet"]["spec"]["endpoints"]
    services = {port["name"]: name for name, each in rdma.all("Service").items() for port in each["spec"]["ports"]}
    assert [services[endpoint["port"]] for endpoint in endpoints] == ["tercet-gateway", "tercet-router"]
    assert endpoints[0]["authorization"]["credentials"] == {"name": "keys", "key": "api-key"}
