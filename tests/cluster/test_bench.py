import json
import subprocess
import sys

import pytest

from tests.support.served import DEFAULT_SPLIT, on_cluster

pytestmark = on_cluster(DEFAULT_SPLIT)


def bench(cluster, *words):
    command = [sys.executable, "-m", "tercet", "bench", "--url", f"{cluster.http_url}/v1", *words]
    return subprocess.run(command, capture_output=True, text=True)


def test_goodput_counts_only_the_requests_that_keep_the_promise(cluster):
    easy, impossible = (
        json.loads(bench(cluster, "json", "--json", "--first-token-ms", limit, "--gap-ms", limit).stdout)
        for limit in ("1000000", "0")
    )
    assert easy["goodput_per_s"] == pytest.approx(easy["requests_per_s"])
    assert (impossible["goodput_per_s"], easy["tokens_per_request"], easy["grammar_held"]) == (0, 32, 1)
    assert 0 < easy["first_token_p50_ms"] <= easy["first_token_p99_ms"]
    assert 0 < easy["gap_p50_ms"] <= easy["gap_p99_ms"]


def test_the_table_has_a_row_a_workload_and_an_unknown_one_is_named(cluster):
    assert bench(cluster, "width2").stdout.splitlines()[-1].startswith("width2")
    refused = bench(cluster, "singel")
    assert refused.returncode == 1
    assert "no workload singel" in refused.stderr
