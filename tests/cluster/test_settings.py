"""SPEC, config files, seats and refusals: all that is decided before a worker loads."""

import json
import random
import socket
import subprocess
import sys

import pytest

from tercet import cli
from tercet.cluster import memory
from tercet.cluster.plan import default_workers, seat_workers, without_encoders
from tercet.config import make_settings, read_config
from tercet_common.errors import StartError
from tercet_common.settings import Settings
from tercet_common.spec import Shape, parse_spec, parse_workers

GIB = 1 << 30


def tercet(*arguments):
    command = [sys.executable, "-m", "tercet", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_a_spec_counts_workers_and_orders_their_roles():
    assert parse_spec("e, 2P,dp") == [Shape("e"), Shape("p"), Shape("p"), Shape("pd")]


def test_tensor_parallelism_spares_encoders_and_an_entry_may_override_it():
    assert parse_spec("e,ep,2d:4,p:1", 2) == [("e", 1), ("ep", 2), ("d", 4), ("d", 4), ("p", 1)]


@pytest.mark.parametrize(
    "spec", ["", "e,,pd", "0pd", "ppd", "x", "e,p", "d", "p2,d", "99999999pd", "e:2,pd", "pd:0", "pd:17"]
)
def test_a_bad_spec_is_refused_with_examples(spec):
    with pytest.raises(StartError, match="such as epd"):
        parse_spec(spec)


@pytest.mark.parametrize("gpus", range(9))
@pytest.mark.parametrize("encodes", [False, True])
def test_by_default_each_gpu_gets_one_worker_and_every_role_is_there(gpus, encodes):
    workers = default_workers(gpus, encodes)
    workers = workers if encodes else without_encoders(workers)
    seats = seat_workers(workers, [80 * GIB] * gpus, 16 * GIB)
    assert sorted(seat.gpu for seat in seats) == (list(range(gpus)) or [None])
    assert set("".join(worker.roles for worker in workers)) == set("epd" if encodes else "pd")


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("gpus", range(4, 10))
def test_by_default_split_workers_share_no_gpu(gpus, ranks):
    seats = seat_workers(default_workers(gpus, True, ranks), [80 * GIB] * gpus, 0)
    assert len({seat.gpu for seat in seats}) == len(seats) > gpus - ranks
    assert set("".join(seat.roles for seat in seats)) == set("epd")


@pytest.mark.parametrize("seed", range(30))
def test_a_workers_ranks_take_different_gpus_and_no_gpu_is_overbooked(seed):
    chance = random.Random(seed)
    free = [chance.randint(1, 80) * GIB for _ in range(chance.randint(1, 8))]
    spec = ",".join(chance.choice(["e", f"p:{chance.randint(1, len(free))}", "d"]) for _ in range(chance.randint(1, 6)))
    seats = seat_workers(parse_workers(spec), free, 0)
    assert len({(seat.rank.meeting, seat.gpu) for seat in seats}) == len({seat.name for seat in seats}) == len(seats)
    for gpu, room in enumerate(free):
        assert sum(seat.memory_bytes for seat in seats if seat.gpu == gpu) <= 0.92 * room


def test_more_ranks_than_gpus_are_refused():
    with pytest.raises(StartError, match="needs 4 GPUs, and this host shows 2"):
        seat_workers(parse_spec("p:4,d"), [GIB, GIB], 0)


def test_workers_on_one_device_divide_its_memory():
    encoder, prefill, decode = seat_workers(parse_spec("e,p,d"), [100 * GIB], 0)
    assert encoder.memory_bytes < prefill.memory_bytes == decode.memory_bytes
    assert encoder.memory_bytes + 2 * decode.memory_bytes == pytest.approx(92 * GIB)
    assert [seat.memory_bytes for seat in seat_workers(parse_spec("2pd"), [], 16 * GIB)] == [4 * GIB] * 2


def test_large_workers_get_gpus_of_their_own_and_a_full_gpu_gets_none():
    _, prefill, decode = seats = seat_workers(parse_spec("e,p,d"), [80 * GIB, GIB, 80 * GIB], 0)
    assert {prefill.gpu, decode.gpu} == {seat.gpu for seat in seats} == {0, 2}


@pytest.mark.parametrize(("limit", "free"), [("max", 1000), ("600", 250), ("9000", 1000)])
def test_a_containers_memory_limit_counts(tmp_path, limit, free):
    for name, text in {"max": limit, "current": "400", "stat": "anon 350\ninactive_file 50"}.items():
        (tmp_path / f"memory.{name}").write_text(text + "\n")
    assert memory.free_on_host(1000, tmp_path) == free


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_read_as_people_save_it(tmp_path, encoding):
    lines = ["model: m", "max-model-len: 4_096", "api_key: 0123", "prefix_cache: no", "dtype:", "logits_processor:"]
    (file := tmp_path / "c.yaml").write_bytes("\r\n".join([*lines, "  ban: a:b"]).encode(encoding))
    expected = Settings(
        model="m", max_model_len=4096, api_key="0123", prefix_cache=False, logits_processor={"ban": "a:b"}
    )
    assert make_settings(read_config(file)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_modle_len: 9", "Did you mean max_model_len"),
        ("port: 1\nport: 2", "sets port twice"),
        ("dtype: half", "dtype: .*'bfloat16'"),
        ("api_key: #x9", "gives api_key no value"),
        ("api_key: clé", "api_key: .*ASCII"),
        ("freeze_timeout: inf", "freeze_timeout: .*1000000"),
        ("workers: [", "Cannot read"),
        ("cors_origin: &a [*a]", "nested"),
    ],
)
def test_a_fault_in_a_config_is_named(tmp_path, text, message):
    (file := tmp_path / "c.yaml").write_text("model: m\n" + text, "utf-8")
    with pytest.raises(StartError, match=message):
        make_settings(read_config(file))


@pytest.mark.parametrize("field", Settings.model_fields)
def test_no_setting_may_be_empty(field):
    with pytest.raises(StartError, match="Name a model" if field == "model" else f"{field}: it is empty"):
        make_settings({"model": "m", field: ""})


@pytest.mark.parametrize("values", [{"host": " "}, {"cors_origin": ["a", ""]}, {"logits_processor": {"": "a:b"}}])
def test_nor_may_it_be_blank_or_have_an_empty_entry(values):
    with pytest.raises(StartError, match="it is empty"):
        make_settings({"model": "m"} | values)


def test_an_empty_key_in_the_environment_does_not_open_the_server(monkeypatch):
    monkeypatch.setenv("TERCET_API_KEY", "")
    monkeypatch.setattr(cli.logs, "configure", lambda *_: None)
    monkeypatch.setattr(cli, "_run", lambda host, _: keys.append(host.settings.api_key))
    keys = []
    with pytest.raises(StartError, match="TERCET_API_KEY is empty"):
        cli.app(["gateway", "m"], standalone_mode=False)
    cli.app(["gateway", "m", "--api-key", "k"], standalone_mode=False)
    assert keys == ["k"]


def test_one_value_stands_for_a_list_and_a_list_for_a_spec(tmp_path):
    lines = "model: m", "cors_origin: http://localhost:3000", "image_network: 10.0.0.0/8, ::1", "workers: [e, p, 2d]"
    (file := tmp_path / "c.yaml").write_text("\n".join(lines))
    lists = {"cors_origin": ["http://localhost:3000"], "image_network": ["10.0.0.0/8", "::1"]}
    assert make_settings(read_config(file)) == Settings(model="m", workers="e,p,2d", **lists)


@pytest.mark.parametrize("field", ["chat_template", "tls_cert", "tls_key", "image_folder"])
def test_a_path_may_begin_at_home(field, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for path in "~/a", tmp_path / "a":
        assert getattr(make_settings({"model": "m", field: path}), field) == str(tmp_path / "a")


def test_a_key_loses_the_newline_that_its_file_ended_with():
    assert make_settings({"model": "m", "api_key": "secret\n"}).api_key == "secret"


def test_flags_override_the_config_and_a_taken_port_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        (file := tmp_path / "c.yaml").write_text(json.dumps({"model": "m", "port": 0, "grpc_port": 0}))
        result = tercet("serve", "--config", file, "--grpc-port", port)
    assert result.returncode == 1
    assert result.stderr == f"tercet: Port {port} is taken. Stop what uses it, or choose another with --grpc-port.\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a model"),
        (["./nowhere"], "There is no folder ./nowhere"),
        (["not a/model/name"], "neither a folder nor a Hugging Face model"),
        ([sys.prefix], "config.json"),
        (["m", "--workers", "e,p"], "has no decode worker"),
        (["m", "--logits-processor", "a:b"], "NAME=a:b"),
        (["m", "--chat-template", "nowhere"], "there is no file nowhere"),
    ],
)
def test_a_bad_command_is_refused_by_name(arguments, message):
    result = tercet("serve", "--port", 0, "--grpc-port", 0, *arguments)
    assert result.returncode == 1
    assert message in result.stderr and "Traceback" not in result.stderr


def test_the_command_line_imports_neither_torch_nor_ray():
    code = "import sys, tercet.cli; print({'torch', 'ray', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
