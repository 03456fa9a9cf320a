"""The real step loop, schedulers, pages, leases and router, under seeded orderings of delay, loss, cancellation and
crash. Only the model, the network and the clock are stand-ins."""

import asyncio
import collections
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tercet_common.settings import Settings
from tercet_core.leases import Leases
from tercet_core.models.family import Family
from tercet_core.pages import PAGE
from tercet_core.post import Post
from tercet_core.site import Site
from tercet_core.worker import Worker
from tercet_decode.decode import Decode
from tercet_decode.intake import Intake
from tercet_decode.states import States
from tercet_encoder.encoder import Budget, Encoder
from tercet_prefill import snapshots
from tercet_prefill.prefill import Prefill
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb
from tercet_router.dispatch import Dispatcher
from tercet_router.links import Link
from tests.simulation.device import END, IMAGE, Device, Helpers, Pool, embeddings_of, sample, scores_after

pytestmark = pytest.mark.unhurried
SPECS = ["epd", "e,pd", "e,p,d", "ep,d", "ed,p", "e,e,p,p,d,d", "epd,epd", "e,p,pd", "e,pd,d", "ep,ep,e,pd,d"]
LEASE_SECONDS = 10


@pytest.fixture(autouse=True)
def snapshots_of_short_prompts(monkeypatch):
    monkeypatch.setattr(snapshots, "_WORTH_A_SNAPSHOT", 1)


class Toy(Family):
    def __init__(self, world):
        self.config, self.short_context = SimpleNamespace(is_encoder_decoder=False), world.short_context


class Host:
    """A real worker, with its end of the router's stream."""

    def __init__(self, world, name, roles):
        rng = world.random
        self.pools = {
            "kv": Pool(rng.choice([11, 14, 40]) + 6 * world.state_pages),
            "embeddings": Pool(rng.choice([4, 12])),
        }
        self.helpers, device = (
            Helpers(world, self.pools),
            Device(*self.pools.values(), rng.random() < 0.7, world.state_pages),
        )
        self.site = site = Site(name, *self.pools.values(), Leases(LEASE_SECONDS, lambda: world.now), self.helpers)
        chunk, budget = rng.choice([7, 16, 40]), Budget(rng.choice([1, 50]), rng.choice([1, 9]))
        parts = {
            "e": Encoder(site, self.helpers, device.encode, budget, budget),
            "p": Prefill(site, Toy(world), device, budgets=(chunk, chunk), state_pages=world.state_pages),
            "d": Decode(
                site,
                Intake(site, SimpleNamespace(spelling=lambda _: []), None, {}),
                device,
                max_rows=rng.choice([4, 64]),
                draft_rows=0 if world.state_pages else rng.choice([0, 8]),
                state_pages=world.state_pages,
                short_context=world.short_context,
            ),
        }
        card = pb.Card(peer=pb.Peer(id=name), model=pb.ModelFacts(image_marker=IMAGE), page_tokens=PAGE)
        own, about = [parts[role] for role in roles], api.WorkerStatus(id=name, roles=roles)
        self.worker = Worker(site, own, device, card=card, about=about, device=torch.device("cpu"))
        self.post = Post(self, site, own, about)
        self.link = Link(card, api.WorkerStatus(id=name, roles=roles, state="ready"))
        self.orders, self.reports, self.busy = [pb.Orders()], collections.deque(), True

    def receive(self):
        orders, self.orders = self.orders, []
        return [(1, some) for some in orders]

    def send(self, _, reports):
        self.reports.append(pb.Reports.FromString(reports.SerializeToString()))

    def step(self):
        self.busy = self.worker.step(self.post)


class World:
    def __init__(self, seed):
        self.random, self.now, self.hosts, self.started = random.Random(seed), 0.0, {}, 0
        self.dispatcher = Dispatcher(Settings(model="toy"), None)
        self.state_pages = self.random.choice([0, 0, 0, 1, 2])
        self.short_context = self.random.choice([None, None, 18, 39])
        self.losses = self.random.choice([0, 3])
        for roles in self.random.choice(SPECS).split(","):
            self.start(roles)

    def start(self, roles):
        self.started += 1
        host = self.hosts[f"{roles}{self.started}"] = Host(self, f"{roles}{self.started}", roles)
        self.dispatcher.joined(host.link)

    def loses(self):
        lost = self.losses > 0 and self.random.random() < 0.03
        self.losses -= lost
        return lost

    def crash(self, later):
        """The router learns of it later, and the replacement comes later still."""
        if self.hosts:
            host = self.hosts.pop(self.random.choice(sorted(self.hosts)))
            later.append(lambda: (self.dispatcher.lost(host.link), later.append(lambda: self.start(host.link.roles))))

    def moves(self):
        """All that could happen next. An idle worker takes no step, so a missed wake-up shows as a hang."""
        for host in self.hosts.values():
            if host.busy or host.orders or host.site.finished_elsewhere:
                yield host.step
            if host.link.has_orders.is_set():
                yield lambda host=host: host.orders.append(host.link.take_orders())
            if host.reports:
                yield lambda host=host: self.dispatcher.heard(host.link, host.reports.popleft())
            if host.helpers.pending:
                yield lambda host=host: host.helpers.advance(self.random)


def reference(cells, job):
    """The answer, with no pages, batches or attempts."""
    if not job.HasField("beams"):
        answers = [[] for _ in range(job.n)]
        for choice, tokens in enumerate(answers):
            while len(tokens) < job.max_tokens and END not in tokens:
                tokens.append(sample(cells + tokens, choice))
        return answers
    live, finished, width = [(np.float32(0), [])], [], job.beams.width
    while live and len(finished) < width:
        grown = [(total + s, [*row, t]) for total, row in live for t, s in enumerate(scores_after(cells + row))]
        grown.sort(key=lambda beam: -beam[0])
        ends = [row[-1] == END or len(row) == job.max_tokens for _, row in grown]
        finished += [beam for beam, end in zip(grown[:width], ends, strict=False) if end]
        live = [beam for beam, end in zip(grown, ends, strict=True) if not end][:width]
    return [row for _, row in sorted(finished, key=lambda beam: -beam[0])[: job.n]]


async def client(world, rng):
    """Prompts and images repeat, so that the caches are hit."""
    files = [bytes([rng.choice([3, 20]), rng.randrange(2)]) for _ in range(rng.choice([0, 0, 1, 2]))]
    cells = [rng.randrange(1, 3)] * rng.choice([1, 16, 35])
    job = pb.Job(prompt=pb.Prompt(tokens=cells, priority=rng.randrange(2)), stops={"tokens": [END]}, stream=True)
    job.n, job.max_tokens = rng.choice([1, 1, 3]), rng.choice([1, 5, 21])
    if rng.random() < 0.4:
        job.beams.width, job.beams.early_stopping, job.beams.length_penalty = 3, api.Beams.WHEN_FULL, 0
    elif job.n == 1 and rng.random() < 0.5:
        job.stops.ClearField("tokens")
        job.max_tokens = 60
    answer, endings = [[] for _ in range(job.n)], [0] * job.n
    with world.dispatcher.open("simulated") as ticket:
        layouts = await ticket.describe(pb.Describe(images=[{"data": data} for data in files])) if files else []
        for layout, data in zip(layouts, files, strict=True):
            image = job.prompt.images.add(hash=layout.hash, embeddings=layout.embeddings, start=len(cells))
            job.prompt.tokens.extend([*layout.tokens, 5])
            cells = [*cells, *embeddings_of(data), 5]
            image.end, image.placeholder = len(cells) - 1, IMAGE
        await ticket.start(job)
        async for reports in ticket:
            for report in reports:
                answer[report.choice] += report.tokens
                endings[report.choice] += bool(report.finish_reason)
    assert endings == [1] * job.n
    if job.stops.tokens:
        assert answer == reference(cells, job)
    else:
        assert answer[0] == [sample(cells + answer[0][:place], 0) for place in range(job.max_tokens)]


async def simulate(seed):
    world, tasks = World(seed), []
    rng, later = world.random, []

    def arrive():
        tasks.append(asyncio.create_task(client(world, random.Random(rng.random()))))

    def expire_leases():
        world.now += LEASE_SECONDS

    troubles = [lambda: world.crash(later), lambda: tasks and rng.choice(tasks).cancel(), expire_leases] * 2
    events = [arrive] * 7 + rng.sample(troubles, rng.randrange(5))
    rng.shuffle(events)
    for _ in range(20_000):
        await asyncio.sleep(0)
        moves = list(world.moves())
        if not moves:
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            moves = list(world.moves())
        if (queue := later or events) and (not moves or rng.random() < 0.1):
            queue.pop(0)()
        elif moves:
            rng.choice(moves)()
        else:
            break
    assert all(task.done() for task in tasks), "a request hangs"
    for task in tasks:
        if not task.cancelled():
            task.result()
    for host in world.hosts.values():
        status = host.link.status
        assert (status.requests, status.pages_held, status.leases, host.site.freeing, host.link.load) == (0,) * 5
    samples = world.dispatcher.retries.collect()[0].samples
    return {sample.labels["cause"] for sample in samples if sample.name.endswith("_total") and sample.value}


async def simulate_all(seeds):
    """Return in how many runs each cause of a retry came up."""
    seen = collections.Counter()
    for seed in seeds:
        try:
            seen.update(await simulate(seed))
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    return seen


@pytest.mark.parametrize("first", range(0, 2000, 500))
def test_every_request_ends_once_with_its_undisturbed_answer_and_all_is_freed(first):
    seen = asyncio.run(simulate_all(range(first, first + 500)))
    assert min(seen[cause] for cause in ("preempted", "worker_lost", "transfer_failed", "long_rope")) >= 10, seen


def _drop_but_keep_the_stamp(leases, slot):
    if lease := leases._held.pop(slot, None):
        lease.pool.release(lease.pages)


def _pull_without_holding(site, signal, name, offer, pages, then):
    site.when_done(site.transfers.read(signal.sender, name, offer, pages), then)


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (Leases, "_drop", _drop_but_keep_the_stamp),
        (Leases, "end", lambda *_: None),
        (Site, "pull", _pull_without_holding),
        (Decode, "_preempt_for", lambda *_: None),
        (States, "fork", lambda *_: None),
        (States, "keep", lambda *_: None),
        (snapshots.PromptState, "_names", lambda state, _: (bytes([part]) for part in range(len(state._own)))),
    ],
)
def test_the_simulation_finds_a_planted_fault(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError, match="seed"):
        asyncio.run(simulate_all(range(2000)))


def test_a_prompt_that_a_smaller_prefill_pool_can_never_hold_is_refused_and_not_queued():
    host = Host(World(0), "p", "p")
    order = {"prompt": {"tokens": [5] * host.site.kv.total * PAGE}}
    host.orders.append(pb.Orders(signals=[pb.Signal(attempt=1, sender="d", prefill=order)]))
    host.step()
    assert [signal.failed.cause for reports in host.reports for signal in reports.signals] == [pb.Failed.INVALID]
