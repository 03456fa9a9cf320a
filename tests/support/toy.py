"""Workers that speak the protocol without a model, and a router wired straight to them, one message at a time."""

import asyncio
from collections import deque

from tercet_common.settings import Settings
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb
from tercet_router.dispatch import Dispatcher
from tercet_router.links import Link

POISON = 666
"""A decode worker dies when it is to grow a prompt that starts with this."""


def toy_answer(prompt, choice, length):
    """Each token is the sum of all before it and the choice's number, modulo 997."""
    tokens = list(prompt)
    for _ in range(length):
        tokens.append((sum(tokens) + choice + 1) % 997)
    return tokens[len(prompt) :]


class Toy:
    def __init__(self, name, images=False, **fingerprint):
        """The name starts with the roles: `pd1`."""
        self.id, self.roles, self.state = name, name.rstrip("0123456789"), "ready"
        facts = pb.ModelFacts(max_model_len=4096, vocabulary=997, image_marker=1 if images else None)
        fingerprint = {"dtype": "float32", "weights": "a"} | fingerprint
        self.card = pb.Card(peer=pb.Peer(id=name), fingerprint=fingerprint, model=facts, page_tokens=16, kv_tokens=8192)
        self.holds, self.peers, self.heard = set(), set(), []
        self._jobs, self._prefills, self._growing = {}, {}, {}
        self._reports = pb.Reports()

    @property
    def poisoned(self):
        return any(self._jobs[attempt].prompt.tokens[0] == POISON for attempt in self._growing)

    def status(self):
        return api.WorkerStatus(id=self.id, roles=self.roles, state=self.state, requests=len(self.holds))

    def obey(self, orders):
        self.peers |= {peer.id for peer in orders.peers}
        for signal in orders.signals:
            self._handle(signal)
        self.peers -= set(orders.lost_peers)

    def give_up(self, attempt, cause):
        self._send(attempt, "", failed=pb.Failed(cause=cause, message="it was tested"))
        self._growing.pop(attempt, None)

    def step(self):
        """Grow every job by a token, and return all that there is to report."""
        for attempt, length in list(self._growing.items()):
            job = self._jobs[attempt]
            self._growing[attempt] = length = length + 1
            done = length + job.resumed == job.max_tokens
            for choice in range(job.n):
                token = toy_answer(job.prompt.tokens, choice, length)[-1]
                reason, last = api.LENGTH if done else api.UNFINISHED, done and choice == job.n - 1
                self._reports.tokens.add(
                    attempt=attempt, choice=choice, tokens=[token], finish_reason=reason, last=last
                )
            if done:
                del self._growing[attempt]
        reports, self._reports = self._reports, pb.Reports()
        reports.status.CopyFrom(self.status())
        return reports

    def _handle(self, signal):
        attempt, kind = signal.attempt, signal.WhichOneof("kind")
        self.heard.append(signal)
        if kind in ("describe", "job", "prefill"):
            self.holds.add(attempt)
        assert attempt in self.holds, f"{self.id} got {kind} for an attempt that it does not hold"
        if kind.endswith("offer") and signal.sender != self.id:
            assert signal.sender in self.peers, f"{signal.sender} is a stranger"
            self._send(attempt, signal.sender, release=pb.Release())
        if kind == "describe":
            layouts = [pb.ImageLayout(hash=image.data, tokens=[1], embeddings=1) for image in signal.describe.images]
            self._send(attempt, "", described=pb.Described(images=layouts))
        elif kind == "job":
            job = self._jobs[attempt] = signal.job
            self._send(attempt, "", accepted=pb.Accepted())
            self._send(attempt, job.prefill, prefill=pb.Prefill(prompt=job.prompt, encoder=job.encoder))
        elif kind == "prefill" and signal.prefill.prompt.images:
            self._prefills[attempt] = signal.sender
            self._send(attempt, signal.prefill.encoder, embed=pb.Embed(images=[0]))
        elif kind in ("prefill", "embedding_offer"):
            decode = self._prefills.pop(attempt, signal.sender)
            self._send(attempt, decode, kv_offer=pb.Offer(pages=[1]))
            self._send(attempt, decode, kv_offer=pb.Offer(pages=[2], index=1, handoff=pb.Handoff()))
        elif kind == "embed":
            self._send(attempt, signal.sender, embedding_offer=pb.Offer(pages=[1]))
        elif kind == "kv_offer" and signal.kv_offer.HasField("handoff"):
            self._growing[attempt] = 0
        elif kind == "end":
            self.holds.remove(attempt)
            self._growing.pop(attempt, None)

    def _send(self, attempt, receiver, **kind):
        signal = pb.Signal(attempt=attempt, sender=self.id, receiver=receiver, **kind)
        if receiver == self.id:
            self._handle(signal)
        else:
            self._reports.signals.append(signal)


class Wired:
    """A real Dispatcher with toys for workers. Nothing moves but by `order`, `report` or `run`."""

    def __init__(self, *names, images=False, **settings):
        self.dispatcher = Dispatcher(Settings(model="toy", **settings), None)
        self.toys, self.links, self._in_transit, self._images = {}, {}, {}, images
        for name in names:
            self.join(name)

    def join(self, name, **fingerprint):
        toy = self.toys[name] = Toy(name, self._images, **fingerprint)
        self.links[name], self._in_transit[name] = Link(toy.card, toy.status()), deque()
        self.dispatcher.joined(self.links[name])

    def kill(self, name):
        del self.toys[name]
        self.dispatcher.lost(self.links.pop(name))

    def order(self, name):
        self.toys[name].obey(self.links[name].take_orders())
        if self.toys[name].poisoned:
            self.kill(name)
        else:
            self._in_transit[name].append(self.toys[name].step())

    def report(self, name):
        while name in self.links and self._in_transit[name]:
            self.dispatcher.heard(self.links[name], self._in_transit[name].popleft())

    async def run(self, rounds=40):
        for _ in range(rounds):
            await asyncio.sleep(0)
            for name in list(self.toys):
                self.order(name)
                self.report(name)

    def ask(self, prompt, **job):
        return asyncio.create_task(ask(self.dispatcher, prompt, **job))

    def jobs(self, name):
        return [signal.job for signal in self.toys[name].heard if signal.HasField("job")]

    def assert_clean(self):
        assert not any(toy.holds for toy in self.toys.values())
        assert not any(link.load or link.backlog for link in self.links.values())
        assert not self.dispatcher.attempts and not self.dispatcher.held
        assert self.dispatcher.registry.get_sample_value("tercet_requests_open") == 0


async def ask(dispatcher, prompt, max_tokens=8, n=1, image=None, salt="", pause=None, priority=0):
    """The tokens of each choice. After the first ones it waits for the event `pause`."""
    answer, ends = [[] for _ in range(n)], 0
    with dispatcher.open("test") as ticket:
        describe = pb.Describe(images=[api.Image(data=image)], priority=priority)
        layouts = await ticket.describe(describe) if image else []
        prompt = pb.Prompt(tokens=prompt, images=layouts, cache_salt=salt, priority=priority)
        await ticket.start(pb.Job(prompt=prompt, max_tokens=max_tokens, n=n))
        async for reports in ticket:
            for report in reports:
                answer[report.choice] += report.tokens
                ends += bool(report.finish_reason)
            if pause:
                await pause.wait()
    assert ends == n
    return answer
