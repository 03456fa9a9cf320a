import json
import subprocess
import sys

import pytest

PROGRAM = """
import logging, sys, warnings
from tercet_common import logs
from tercet_common.sandbox import Sandbox
from tercet_common.settings import Settings
from tests.support.helpers import evaluator

logs.configure(Settings(model="test", log_format=sys.argv[1]), "worker d0")
log = logging.getLogger("tercet_core.site")
log.info("%s", "one", extra={"request_id": 'a" b\\nERROR é', "trace_id": None})
log.debug("hidden")
logging.getLogger("grpc").info("hidden")
warnings.warn("two")
sandbox = Sandbox(evaluator, (), 1)
sandbox.submit("throw(KeyError(value))", "hidden", timeout=100).exception()
sandbox.close()
"""


@pytest.fixture
def lines(form):
    ended = subprocess.run([sys.executable, "-c", PROGRAM, form], capture_output=True, text=True, check=True)
    assert "hidden" not in ended.stderr and not ended.stdout
    return ended.stderr.splitlines()


@pytest.mark.parametrize("form", ["json"])
def test_each_record_is_a_line_of_json_and_a_helpers_fault_has_its_place_but_not_its_text(lines):
    first, warning, fault = map(json.loads, lines)
    assert first.pop("time").endswith("+00:00")
    assert first == {
        "level": "info",
        "service": "worker d0",
        "logger": "tercet_core.site",
        "message": "one",
        "request_id": 'a" b\nERROR é',
    }
    assert "two" in warning["message"]
    assert (fault["service"], fault["message"]) == ("worker d0/helper", "a helper process failed: KeyError")
    assert "in throw" in fault["stack"]


@pytest.mark.parametrize("form", ["text"])
def test_a_request_id_cannot_begin_a_line_of_text(lines):
    assert lines[0].endswith(r' INFO worker d0: one request_id="a\" b\nERROR \u00e9"')
