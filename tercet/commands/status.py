from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from tercet.commands import flags
from tercet_common.errors import UnavailableError


def status(
    address: flags.Address = flags.ADDRESS,
    api_key: flags.ApiKey = None,
    tls: flags.Tls = False,
    tls_ca: flags.TlsCa = None,
) -> None:
    """Show a server's model and workers. Fails if some role has no ready worker."""
    console = Console(markup=False, highlight=False)
    with flags.connect(address, api_key, tls_ca or tls) as client:
        workers, model = client.workers(), client.model()
    inputs = "text and images" if model.takes_images else "text"
    console.print(flags.printable(f"{model.name}: {inputs}, up to {model.max_model_len} tokens"), soft_wrap=True)
    table = Table(
        "worker", "roles", "device", "state", "requests", "pages", "leases", "received", box=None, pad_edge=False
    )
    for worker in workers:
        pages, received = f"{worker.pages_held}/{worker.pages_total}", decimal(worker.bytes_received)
        cells = worker.id, worker.roles, worker.device, worker.state, worker.requests, pages, worker.leases, received
        table.add_row(*(flags.printable(str(cell)) for cell in cells))
    console.print(table)
    ready = "".join(worker.roles for worker in workers if worker.state == "ready")
    needed = ["encoder"] * model.takes_images + ["prefill", "decode"]
    if missing := [role for role in needed if role[0] not in ready]:
        raise UnavailableError(f"No {' or '.join(missing)} worker is ready.")
