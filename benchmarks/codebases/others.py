"""Tables, graphs and knowledge graphs. The profiler was designed without these."""

import torch
from torch import nn

from codebases import FETCH, Case, in_bf16


def skorch_classifier():
    from skorch import NeuralNetClassifier

    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2), nn.Softmax(1))
    inputs, labels = torch.rand(40_000, 20).numpy(), torch.randint(2, (40_000,)).numpy()
    small, large = (NeuralNetClassifier(model, batch_size=n).initialize() for n in (8, 256))
    return Case(
        lambda: small.score(inputs, labels),
        {"small-batches": lambda: large.score(inputs, labels)},
        {
            "data": [*FETCH, (small, "check_is_fitted"), (small, "_set_training")],
            "predict": [(small, "infer")],
        },
    )


def torch_geometric_graphs():
    from torch_geometric import transforms
    from torch_geometric.datasets import FakeDataset
    from torch_geometric.loader import DataLoader
    from torch_geometric.nn import GIN

    data = FakeDataset(400, 60, 6, 16, transform=transforms.AddLaplacianEigenvectorPE(8, None))
    model, stored = GIN(24, 64, 3).eval(), list(data)

    @torch.no_grad()
    def run(graphs=data):
        return [model(it.x, it.edge_index).argmax(1) for it in DataLoader(graphs, 32)]

    return Case(
        run,
        {"starved": lambda: run(stored), "precision": in_bf16(run)},
        {"data": FETCH, "predict": [(model, "forward")]},
    )


def pykeen_ranking():
    from pykeen.datasets import Kinships
    from pykeen.evaluation import RankBasedEvaluator
    from pykeen.models import DistMult

    data = Kinships()
    model = DistMult(triples_factory=data.training, random_seed=0)
    known = [data.training.mapped_triples, data.validation.mapped_triples]

    def run(size=2):
        return RankBasedEvaluator().evaluate(
            model,
            data.testing.mapped_triples,
            size,
            additional_filter_triples=known,
            use_tqdm=False,
        )

    return Case(run, {"small-batches": lambda: run(256)}, {"predict": [(model, "predict")]})
