"""Helm, and what it makes of the chart."""

import os
import re
import subprocess
from pathlib import Path

import yaml

from tests.support.programs import program

CHART = Path(__file__).parents[2] / "deploy" / "helm" / "tercet"
EXAMPLES = sorted((CHART / "examples").glob("*.yaml"))


class HelmError(Exception):
    pass


def helm(*words, values=None, kubeconfig=os.devnull):
    """It knows no cluster but that of `kubeconfig`."""
    command = [program("helm"), *words, *(["--values", "-"] if values else [])]
    environment = {"KUBECONFIG": str(kubeconfig), "HOME": str(Path(kubeconfig).parent), "KUBECACHEDIR": os.devnull}
    done = subprocess.run(command, input=yaml.safe_dump(values), env=environment, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise HelmError(done.stdout + done.stderr)
    return done.stdout


def render(*flags, release="tercet", **values):
    return Manifests(yaml.load_all(helm("template", release, CHART, *flags, values=values), yaml.CSafeLoader))


class Manifests:
    def __init__(self, objects):
        self.objects = [each for each in objects if each]

    def all(self, kind):
        """By name."""
        return {each["metadata"]["name"]: each for each in self.objects if each["kind"] == kind}

    def templates(self):
        """Each Deployment's pod template, by component."""
        templates = (deployment["spec"]["template"] for deployment in self.all("Deployment").values())
        return {template["metadata"]["labels"]["app.kubernetes.io/component"]: template for template in templates}

    def pod(self, component):
        return self.templates()[component]["spec"]

    def container(self, component):
        [container] = self.pod(component)["containers"]
        return container

    def config(self, component):
        """The text of its --config file."""
        [name] = [
            volume["configMap"]["name"] for volume in self.pod(component)["volumes"] if volume["name"] == "config"
        ]
        return self.all("ConfigMap")[name]["data"]["config.yaml"]


def selects(selector, labels):
    return selector.items() <= labels.items()


def expand(text, variables):
    """As the kubelet does in commands and variables."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else variables.get(m[1], m[0]), text)
