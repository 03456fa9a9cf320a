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
    inputs = "text, images and videos" if model.takes_videos else "text and images" if model.takes_images else "text"
    console.print(flags.printable(f"{model.name}: {inputs}, up to {model.max_model_len} tokens"), soft_wrap=True)
    columns = ("worker", "roles", "host", "device", "state", "requests", "pages", "leases", "received", "over")
    table = Table(*columns, box=None, pad_edge=False)
    for worker in workers:
        pages, received = f"{worker.pages_held}/{worker.pages_total}", decimal(worker.bytes_received)
        over = f"{worker.transport} {decimal(int(worker.bandwidth))}/s".strip() if worker.bandwidth else ""
        place = worker.id, worker.roles, worker.host, worker.device
        cells = *place, worker.state, worker.requests, pages, worker.leases, received, over
        table.add_row(*(flags.printable(str(cell)) for cell in cells))
    console.width = max(console.width, console.measure(table, options=console.options.update_width(1000)).maximum)
    console.print(table)
    ready = "".join(worker.roles for worker in workers if worker.state == "ready")
    needed = ["encoder"] * model.takes_images + ["prefill", "decode"]
    if missing := [role for role in needed if role[0] not in ready]:
        raise UnavailableError(f"No {' or '.join(missing)} worker is ready.")
