import itertools
import json
import socket
import subprocess
import sys
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from helpers import STRATEGIES, Ordered, Total, eventually, numbered, script
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

from evalkit import AsyncEvaluator, BackgroundError, Profile, evaluate, launch, shard
from evalkit.distributed.mailbox import Mailbox
from evalkit.metrics import AUROC, Apply, Classification, Mean, PerBatch


def cpus(count):
    return ["cpu"] * count


def loader(outputs, targets, batch_size=1, **options):
    return DataLoader(
        TensorDataset(torch.tensor(outputs), torch.tensor(targets)), batch_size, **options
    )


IDS = {"ids": PerBatch(lambda ids, *_: ids.tolist())}


def test_13_samples_on_8_ranks():
    result = evaluate(
        abs, loader([0] * 3 + [1] * 10, [1] * 13), {"m": Classification(2)}, devices=cpus(8)
    )
    assert (result.metrics["m"]["accuracy"], result.samples, result.batches) == (10 / 13, 13, 13)
    spans = result.profile.spans()
    assert {f"rank {n}" for n in range(8)} <= set(spans.lane)
    assert spans.start.min() >= 0 and spans.end.max() <= result.profile.wall + 0.01  # one clock
    assert sum(result.profile.seconds.values()) == pytest.approx(result.profile.wall)


def test_no_mean_of_means_and_no_trouble_with_an_empty_rank():
    mean = {"m": Mean(lambda output, _: output.mean())}
    assert evaluate(abs, loader([0.0, 0, 0, 0, 10], [0] * 5, 4), mean, devices=cpus(2)).metrics == {
        "m": 2.0
    }
    assert evaluate(abs, loader([0.2, 0.8], [0, 1]), {"m": AUROC()}, devices=cpus(3)).metrics == {
        "m": 1.0
    }


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_each_id_comes_exactly_once_whatever_the_seeds(ranks):
    cases = list(itertools.product(range(10), (1, 2, 4), (False, True)))

    def job(rank):
        torch.manual_seed(rank.index)
        shards = [
            shard(DataLoader(range(n), size, shuffle=bool(n and mixed))) for n, size, mixed in cases
        ]
        return [(len(own), [batch.tolist() for batch in own]) for own in shards]

    for (n, size, _), *shares in zip(cases, *launch(job, devices=cpus(ranks)), strict=True):
        assert all(length == len(batches) for length, batches in shares)
        batches = [batch for _, own in shares for batch in own]
        assert sorted(i for batch in batches for i in batch) == list(range(n))
        assert len(batches) == -(-n // size)


def test_a_shuffled_loader_gives_the_serial_batches():
    shuffled = loader(list(range(9)), [0] * 9, 2, shuffle=True)
    assert (
        evaluate(abs, shuffled, IDS, devices=cpus(2)).metrics
        == evaluate(abs, shuffled, IDS).metrics
    )


def test_padding_and_dropping_are_reported():
    def job(rank):
        padded = DataLoader(range(5), 2, sampler=DistributedSampler(range(5)))
        with warnings.catch_warnings(record=True, action="always") as said:
            ids = [
                [b.tolist() for b in shard(it)]
                for it in (padded, DataLoader(range(5), 2, drop_last=True))
            ]
        return ids, [str(warning.message) for warning in said]

    (first, said), (second, _) = launch(job, devices=cpus(2))
    assert (first, second) == ([[[0, 1], [4]], [[0, 1]]], [[[2, 3]], [[2, 3]]])
    assert "DistributedSampler" in said[0] and "drop_last" in said[1]


class Stream(IterableDataset):
    def __init__(self, shards_itself, items):
        self.shards_itself, self.items = shards_itself, items

    def __iter__(self):
        own = slice(dist.get_rank(), None, 2) if self.shards_itself else slice(None)
        return iter(self.items[own])


@pytest.mark.parametrize("itself", [False, True])
def test_a_stream_without_a_length_is_scored_once(itself):
    result = evaluate(
        abs, Stream(itself, numbered(11)), {"m": Ordered()}, devices=cpus(2), presharded=itself
    )
    assert result.metrics == {"m": list(range(11))}


@pytest.mark.parametrize("items", [numbered(11), numbered(2), [(1, {"text": [t]}) for t in "abcd"]])
def test_a_self_sharding_stream_is_not_silently_sharded_again(items):
    with pytest.raises(BackgroundError, match="presharded=True"):
        evaluate(abs, Stream(True, items), {"m": Total()}, devices=cpus(2))


def test_a_dataset_of_batches_can_be_shared_out():
    batches = TensorDataset(torch.arange(5), torch.arange(5))
    assert evaluate(abs, batches, {"m": Total()}, devices=cpus(2)).metrics == {"m": 10}


@pytest.mark.parametrize("barrier", [False, True])
def test_a_rank_without_batches_blocks_no_one_for_good(barrier):
    def job(rank):
        options = {"max_bytes": 1, "stall_after": 0.2 if barrier else None}
        with AsyncEvaluator({"m": Ordered()}, distributed=True, **options) as pool:
            with warnings.catch_warnings(record=True, action="always") as said:
                for value in range(5 * rank.index):
                    pool.update(value)
            if barrier:
                dist.barrier()
            return pool.compute()["m"], any("more than max_bytes" in str(w.message) for w in said)

    assert launch(job, devices=cpus(2))[1] == (list(range(5)), barrier)


@pytest.mark.parametrize(
    ("strategy", "peekers"),
    [("serial", {0}), ("thread", {2}), *((s, {0, 1, 2}) for s in STRATEGIES)],
)
def test_running_scores_on_uneven_ranks_over_two_epochs(strategy, peekers):
    def job(rank):
        results, metrics = [], {"sum": Total(), "order": Ordered()}
        with AsyncEvaluator(
            metrics, strategy=strategy, workers=1, distributed=True, max_bytes=64
        ) as pool:
            for _ in range(2):
                counts = []
                for batch in shard(numbered(10)):
                    pool.update(*batch)
                    if rank.index in peekers:
                        counts.append(pool.peek().batches)
                if rank.index in peekers:  # while the others are in compute(), or peeking too
                    assert eventually(lambda: pool.peek().metrics.get("sum") == 45, 60)
                assert counts == sorted(counts)
                results += [pool.compute(), pool.compute()]
                pool.reset()
        return results

    assert launch(job, devices=cpus(3)) == [[{"sum": 45, "order": list(range(10))}] * 4] * 3


def test_updates_may_follow_compute_and_shards_may_be_lopsided():
    def job(rank):
        with AsyncEvaluator({"order": Ordered()}, distributed=True, max_bytes=1) as pool:
            for value in [[0], [1, 2, 3, 4]][rank.index]:
                pool.update(value)
            first = pool.compute()
            pool.update(5 + rank.index)
            return first["order"], pool.compute()["order"]

    assert launch(job, devices=cpus(2)) == [(list(range(5)), list(range(7)))] * 2


def test_inputs_for_rank_0_are_bounded(gate):
    def job(rank):
        with AsyncEvaluator({"m": Ordered(gate)}, distributed=True, max_bytes=5_000_000) as pool:
            if rank.index == 1:
                threading.Timer(1, lambda: (sent.append(Mailbox.bytes_sent), gate.open())).start()
            for value in shard(range(60)):
                pool.update(torch.full((250_000,), float(value)))
            return pool.compute()["m"], sent

    sent = []
    _, (order, (while_blocked,)) = launch(job, devices=cpus(2))
    assert order == list(range(60)) and while_blocked < 8e6  # of its 30 MB


@pytest.mark.parametrize(
    ("indices", "outcome"),
    [
        ([[3, 0], [2, 1]], [0, 1, 2, 3]),
        ([[0, 1, 2], []], [0, 1, 2]),
        ([[0, 1], [1, 2]], "Batch 1 was scored more than once"),
        ([[0], [3]], "Batches 1, 2 were never scored"),
    ],
)
def test_given_indices_set_the_order_and_are_checked(indices, outcome):
    def job(rank):
        with AsyncEvaluator({"m": Ordered()}, distributed=True, max_bytes=1) as pool:
            for index in indices[rank.index]:
                pool.update(index, index=index)
            try:
                return pool.compute()["m"]
            except BackgroundError as error:
                return str(error).partition(".")[0]

    assert launch(job, devices=cpus(2)) == [outcome] * 2


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "metric", [Total(lambda n: 1 // int(n - 1)), Apply(lambda n, _: 1 // int(n - 1), Ordered())]
)
def test_the_cause_of_a_failure_on_a_rank_is_the_metrics_own_error(strategy, metric):
    with pytest.raises(BackgroundError, match="'m' failed on batch 1") as caught:
        evaluate(abs, numbered(3), {"m": metric}, strategy=strategy, workers=1, devices=cpus(2))
    assert type(caught.value.__cause__) is ZeroDivisionError


def test_a_skipped_batch_is_noticed():
    def job(rank):
        with AsyncEvaluator({"m": Total()}, distributed=True) as pool:
            for number in shard(range(6)):
                if number != 5:
                    pool.update(number)
            return pool.compute()

    with pytest.raises(BackgroundError, match="dealt out 6 batches, but 5 were scored"):
        launch(job, devices=cpus(2))


def test_slow_is_not_dead_and_the_straggler_is_named():
    def model(inputs):
        time.sleep(1.5 * (inputs == 1).item())
        return inputs

    result = evaluate(model, numbered(3), {"m": Total()}, devices=cpus(3))
    assert result.metrics == {"m": 3}
    assert [it.evidence["rank"] for it in result.profile.findings if it.kind == "straggler"] == [1]
    assert result.profile.verdict.startswith("Rank 1 works for")


def test_in_the_middle_of_ddp_training():
    data = [(torch.randn(4, 3), torch.zeros(4)) for _ in range(2)]
    metrics = {"m": Mean(lambda output, _: output.sum(1))}

    def train(rank, validates):
        torch.manual_seed(0)
        net = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 2))
        model, scores = nn.parallel.DistributedDataParallel(net), []
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(torch.randn(8, 3) + 5 * rank.index).square().mean().backward()
            optimiser.step()
            if validates:  # rank 2 has no batch
                together = evaluate(model, data, metrics, distributed=True)
                scores.append((together.metrics["m"], evaluate(net, data, metrics).metrics["m"]))
                assert ("rank 2" in set(together.profile.spans().lane)) == (rank.index == 0)
        return scores, [tensor.tolist() for tensor in net.state_dict().values()]

    results = launch(lambda rank: (train(rank, True), train(rank, False)), devices=cpus(3))
    serial = [alone for _, alone in results[0][0][0]]
    for (scores, state), (_, undisturbed) in results:
        assert [together for together, _ in scores] == pytest.approx(serial, abs=1e-9)
        assert state == undisturbed
    assert [alone for _, alone in results[1][0][0]] != pytest.approx(
        serial
    )  # its buffers do differ


def test_two_nodes_under_torchrun_each_with_a_profile(tmp_path):
    source = """
        import json, torch, torch.distributed as dist, evalkit
        class Mine:
            def reset(self): self.ids = set()
            def update(self, output, target): self.ids.add(int(output))
            def merge(self, other): assert isinstance(other, Mine); self.ids |= other.ids
            def compute(self): return sorted(self.ids)
        dist.init_process_group("gloo")
        batches = torch.utils.data.DataLoader([(n, n) for n in range(5)])
        metrics = {"ids": Mine()}
        result = evalkit.evaluate(abs, batches, metrics, distributed=True, strategy="thread")
        open(f"scores{dist.get_rank()}", "w").write(json.dumps(result.metrics))
        dist.destroy_process_group()
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
    ]
    job = [
        f"--master-port={port}",
        "-m",
        "evalkit.profile",
        "--json",
        "p.json",
        script(tmp_path, source),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        agents = [
            subprocess.Popen([*command, f"--node-rank={n}", *job], cwd=tmp_path) for n in (0, 1)
        ]
    try:
        assert [agent.wait(150) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    for rank in (0, 1):
        assert json.loads((tmp_path / f"scores{rank}").read_text()) == {"ids": list(range(5))}
        assert Profile.load(tmp_path / f"p.rank{rank}.json").summary().calls["predict"] == 3 - rank
