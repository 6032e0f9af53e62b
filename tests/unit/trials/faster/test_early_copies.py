"""Simulated: the CPU stands in for the card, and a copy from pageable memory takes time."""

import contextlib
from unittest import mock

import pytest
import torch
from programs import Net, both_ways, identical, images, notes, runs, takes, train, used

from evalkit.trials.faster import early_copies


@pytest.fixture
def card(monkeypatch):
    card = mock.Mock(pageable=0.1, stream=lambda _: contextlib.nullcontext())
    card.default_stream = card.current_stream

    def pinned(tensor):
        (twin := tensor.clone()).pinned = True
        return twin

    def cuda(tensor, **options):
        is_slow = len(tensor) and not hasattr(tensor, "pinned")
        takes(card.pageable if is_slow else 0, "pageable" if is_slow else "")
        return tensor.clone()

    for name, value in {
        "cuda": card,
        "side_stream": card.Stream,
        "DEVICE": "cpu",
        "_LARGE": 1024,
    }.items():
        monkeypatch.setattr(early_copies, name, value)
    for name, value in {"pin_memory": pinned, "cuda": cuda, "record_stream": mock.Mock()}.items():
        monkeypatch.setattr(torch.Tensor, name, value, raising=False)
    return card


def quick(net, images):
    takes(0.005)
    return net.head(net.convolution(images).mean((2, 3)))


def program(before=lambda it: it):
    model, loader = Net(quick).eval(), images(1600)

    @torch.no_grad()
    def evaluate():
        return [model(before(it).cuda()) for it, _ in loader]

    return evaluate


def test_they_are_kept_where_they_win_and_the_loop_still_waits_for_the_card(card):
    own = vars(torch.Tensor)["cuda"]
    plain, changed, run = both_ways(program)
    identical(plain, changed)
    assert used(run) == {"early_copies"} and runs("pageable") < 10
    assert card.current_stream().synchronize.call_count > 90
    assert run.table.seconds.sum() == pytest.approx(9, abs=0.2)
    assert vars(torch.Tensor)["cuda"] is own and "to" not in vars(torch.Tensor)


def test_they_are_dropped_where_they_do_not(card):
    card.pageable = 0
    _, _, run = both_ways(program)
    assert not used(run) and "no clear gain" in notes(run) and runs("pageable") > 70


def test_a_copy_has_what_the_loop_wrote_behind_torchs_back(card):
    def written(batch):
        batch.numpy()[0] += 1
        return batch

    plain, changed, run = both_ways(lambda: program(written))
    identical(plain, changed)
    assert "early_copies" in used(run)


def test_a_subclass_still_knows_the_method(card):
    known = {torch.Tensor.to}

    class Image(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            takes(0, "known" if func in known else "")
            return super().__torch_function__(func, types, args, kwargs)

    both_ways(lambda: program(lambda it: (it.as_subclass(Image).to("cpu"), it)[1]))
    assert runs("known") == 100


def test_without_pinned_memory_the_copy_is_the_usual_one(card, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", mock.Mock(side_effect=RuntimeError))
    plain, changed, run = both_ways(program)
    identical(plain, changed)
    assert "raised RuntimeError" in notes(run)


def test_training_gets_torchs_own_methods(card):
    def checked(net, images):
        assert not (torch.is_grad_enabled() and "to" in vars(torch.Tensor))
        return quick(net, images)

    def build():
        model, loader = Net(checked), images(320)

        @torch.no_grad()
        def evaluate():
            return [model(it.cuda()) for _, (it, _) in zip(range(15), loader, strict=False)]

        return lambda: train(model, images(32), evaluate)

    plain, changed, run = both_ways(build)
    identical(plain, changed)
    assert "early_copies" in used(run)
