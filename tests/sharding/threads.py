"""A model's ranks as threads of this process, which pass tensors through queues."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import accumulate, product
from queue import SimpleQueue

import torch

from hotshoe.adapters.files import find_adapter
from hotshoe.checkpoint import open_checkpoint
from hotshoe.checkpoint.accounting import CountedWeights
from hotshoe.config import EngineConfig
from hotshoe.engine.batch import Batch
from hotshoe.engine.builder import ModelBuilder, check_division
from hotshoe.engine.capacity import StepLimits
from hotshoe.engine.lora.bank import Bank
from hotshoe.engine.lora.layout import Layout
from hotshoe.engine.lora.reading import read_updates
from hotshoe.host import Host
from hotshoe.spec import Mirrored, ModelNeed, Rows, Shard, Step, Target

_PATIENCE = 120
_BLOCKS = 4
"""For each of the two sequences."""
# Of each sequence: where a step starts, where it ends, and how many of its last logits it wants.
_STEPS = (((0, 30, 0), (0, 9, 0)), ((30, 45, 15), (9, 14, 2)), ((45, 46, 1), (14, 15, 1)))

plugins = cache(lambda: Host.discover().plugins)


class Queues:
    """The `Collectives` of one rank."""

    def __init__(self, shard, queues):
        self._rank, self._stage, self._size = shard.tensor_rank, shard.stage, shard.tensor_size
        self._queues = queues

    def _put(self, x, rows, stage, rank):
        self._queues[(self._stage, self._rank), (stage, rank)].put(x[: rows.count].clone())

    def _get(self, stage, rank):
        tensor = self._queues[(stage, rank), (self._stage, self._rank)].get(timeout=_PATIENCE)
        assert tensor is not None, "another rank failed"
        return tensor

    def sum(self, x, rows):
        for rank in range(self._size):
            self._put(x, rows, self._stage, rank)
        x[: rows.count] = sum(self._get(self._stage, rank) for rank in range(self._size))

    def gather(self, x, borders, rows):
        self._put(x[:, borders[self._rank] : borders[self._rank + 1]], rows, self._stage, 0)
        if self._rank == 0:
            parts = [self._get(self._stage, rank) for rank in range(self._size)]
            x[: rows.count] = torch.cat(parts, dim=1)

    def send(self, x, rows):
        self._put(x, rows, self._stage + 1, self._rank)

    def receive(self, x, rows):
        x[: rows.count] = self._get(self._stage - 1, self._rank)


class Rank:
    def __init__(self, config, shard, queues, with_lora):
        self.shard, self.host = shard, Host(plugins(), config.force)
        self.device = device = self.host.open_device("cpu", threads=1)
        checkpoint = open_checkpoint(self.host, config)
        factory = self.host.model(ModelNeed(checkpoint.config))
        check_division(factory, shard)
        self.weights, limits = _Weighed(checkpoint), StepLimits.of(config, device)
        collectives = None if shard.is_whole else Queues(shard, queues)
        target = Target(device, torch.float32)
        builder = ModelBuilder(self.host, target, self.weights, config, limits, shard, collectives)
        self.bank = Bank(device, Layout(torch.float32, 8, self.weights), 1) if with_lora else None
        builder.adapters = self.bank
        self.model, self.builder = factory(builder), builder
        self.weights.check_all_used()
        builder.allocate_caches(2 * _BLOCKS)
        if self.bank:
            self.bank.allocate(limits)

    def run(self):
        """The logits of a few ragged steps, in which only the first sequence has the adapter."""
        size = self.builder.attentions[0].layout.block_size
        vocab_size, results = self.model.vocab_size, []
        ids = torch.randint(vocab_size, (2, 46), generator=torch.Generator().manual_seed(0))
        ids[0, :2] = torch.tensor([0, vocab_size - 1])
        for chunks in _STEPS:
            step = _step(chunks, ids.tolist(), size)
            if self.bank:
                starts, rows = step.query_starts.host[:3].tolist(), step.output_rows.host
                batch = Batch(
                    query_starts=starts,
                    output_rows=rows[: step.outputs.count].tolist(),
                    adapter_slots=[0, -1],
                )
                self.bank.stage(batch, step)
            logits = torch.full((20, vocab_size), torch.nan)
            forward = partial(self.model.forward, step, logits)
            (forward if self.builder.eager else self.builder.tape.record(forward, self.device))()
            results.append(logits[: step.outputs.count])
        return torch.cat(results)


class _Weighed(CountedWeights):
    def __init__(self, checkpoint):
        super().__init__(checkpoint, lambda: None, torch.float32)
        self.num_held = 0

    def prepare(self, name, part):
        self.num_held += part.shape[0] * part.shape[1]
        return super().prepare(name, part)


def _step(chunks, ids, block_size):
    def mirrored(values, kind=Mirrored):
        tensor = torch.tensor(values, dtype=torch.int32)
        return kind(tensor.numpy(), tensor)

    tokens = [(i, at) for i, (start, end, _) in enumerate(chunks) for at in range(start, end)]
    ends = list(accumulate(end - start for start, end, _ in chunks))
    outputs = [row for end, c in zip(ends, chunks, strict=True) for row in range(end - c[2], end)]
    return Step(
        *(mirrored([len(each)], Rows) for each in (tokens, chunks, outputs)),
        token_ids=mirrored([ids[i][at] for i, at in tokens]),
        positions=mirrored([at for _, at in tokens]),
        slots=mirrored([i * _BLOCKS * block_size + at for i, at in tokens]),
        output_rows=mirrored([*outputs, 0]),
        query_starts=mirrored([0, *ends]),
        context_lens=mirrored([end for _, end, _ in chunks]),
        block_tables=mirrored([range(_BLOCKS), range(_BLOCKS, 2 * _BLOCKS)]),
    )


class Ranks(list):
    def __init__(self, model, tensor_size=1, num_stages=1, adapter=None, **options):
        config = EngineConfig(model=str(model), max_num_batched_tokens=64, **options)
        places = list(product(range(num_stages), range(tensor_size)))
        self._queues = {pair: SimpleQueue() for pair in product(places, places)}
        sizes = {"tensor_size": tensor_size, "num_stages": num_stages}
        shards = [Shard(tensor_rank=rank, stage=stage, **sizes) for stage, rank in places]
        self.extend(Rank(config, shard, self._queues, bool(adapter)) for shard in shards)
        if adapter:
            updates = read_updates(find_adapter("a", str(adapter), None), self[-1].weights)
            layouts = [rank.bank.layout for rank in self]
            for rank in self:
                rank.bank.put(0, "a", rank.bank.layout.pack(updates, layouts))

    def logits(self):
        with ThreadPoolExecutor(len(self)) as threads:
            runs = [threads.submit(self._run, rank) for rank in self]
        results = [run.result() for run in runs]
        return next(each for each, rank in zip(results, self, strict=True) if rank.shard.samples)

    def _run(self, rank):
        try:
            return rank.run()
        except BaseException:
            for queue in self._queues.values():
                queue.put(None)
            raise
        finally:
            rank.device.close()


def assert_like_one_rank(model, *sizes, **options):
    """Sums are in another order, and nothing else differs."""
    expected = Ranks(model, **options).logits()
    for each in sizes:
        found = Ranks(model, *each, **options).logits()
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)
