"""What a host refuses to start with. `tercet doctor` reports the same faults."""

import os
import ssl
from collections.abc import Iterator

from tercet_common.errors import StartError
from tercet_common.settings import Settings
from tercet_common.spec import parse_spec
from tercet_gateway.rpc import Access


def faults(settings: Settings, router: bool = True, gateway: bool = True) -> Iterator[StartError]:
    """Of a host that runs these services. Hosts may share a config, so each needs only the files that it reads."""
    if router and gateway and settings.port == settings.grpc_port != 0:
        yield StartError(f"--port and --grpc-port are both {settings.port}. Give each its own.")
    if bool(settings.tls_cert) != bool(settings.tls_key):
        yield StartError("TLS needs both --tls-cert and --tls-key.")
    files = {field: getattr(settings, field) for field in ["tls_cert", "tls_key"] * (router or gateway)}
    has_pair = bool(files) and all(file and os.path.isfile(file) for file in files.values())
    for field, file in (files | {"chat_template": router and settings.chat_template}).items():
        if file and not os.path.isfile(file):
            yield StartError(f"{flag(field)}: there is no file {file}.", field)
    if gateway and settings.image_folder and not os.path.isdir(settings.image_folder):
        yield StartError(f"--image-folder: there is no folder {settings.image_folder}.", "image_folder")
    try:
        if settings.workers and (router or gateway):
            parse_spec(settings.workers, settings.tensor_parallel)
        if has_pair:
            Access.of(settings)
            # Without a password, OpenSSL would ask for one at the terminal.
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(files["tls_cert"], files["tls_key"], password="")
    except StartError as error:
        yield error
    except ssl.SSLError:
        yield StartError("--tls-key must be the PEM key that belongs to --tls-cert, without a password.", "tls_key")
    except OSError as error:
        yield StartError(f"--tls-cert or --tls-key cannot be read: {error.strerror}.")


def check_no_gpu_was_given() -> None:
    """Kubernetes' device plugin and `docker --gpus` name a container's GPUs. CUDA images say `all`, with or without."""
    given = os.environ.get("NVIDIA_VISIBLE_DEVICES", "")
    if given not in ("", "all", "none", "void") and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        raise StartError(
            f"This container was given a GPU ({given}), but CUDA finds none. Run it with NVIDIA's runtime (in the "
            "chart, workers.runtimeClassName: nvidia). To serve on the CPU, set CUDA_VISIBLE_DEVICES to nothing."
        )


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")
