"""dpl.average gives the whole batch's value of a loss."""

import functools

import torch
from torch.utils import data

import dpl
from support.loops import strict
from support.losses import LOSSES, samples, tokens
from support.oracle import Together, assert_trains_as_one, mlp
from support.ranks import on_ranks
from support.told import refused

AVERAGED = "ignore_index", "label smoothing", "a sum over a count", "selected rows"
AVERAGED += "l1_loss of selected rows", "stacked terms"


@on_ranks("3-shm", slow=["2-gpu"])
def test_the_average_of_a_loss_goes_by_its_count():
    def script(run):
        model, found = run.build(mlp), []
        _optimizer = run.wrap(torch.optim.SGD(model.parameters()), model)
        for batch in (data.DataLoader if run.alone else dpl.DataLoader)(samples(run), 7):
            x, y = (each.to(run.device) for each in batch)
            for name in AVERAGED:
                found.append(run.average(loss := LOSSES[name](model(x), y)))
                loss.backward()
                found += run.average(loss), run.average(model(x).mean())
        return found

    assert_trains_as_one(script)


@on_ranks("3-shm", slow=["2-gpu"])
def test_an_average_that_one_ranks_empty_term_would_make_nan_is_refused():
    def script(run, report, closure=False):
        model, found = run.build(mlp), []
        optimizer = run.wrap(torch.optim.SGD(model.parameters()), model)
        x, y = samples(run)[:7]
        y[:4], y[4:] = -100, y[4:].clamp(min=0)
        loader = (data.DataLoader if run.alone else dpl.DataLoader)(data.TensorDataset(x, y), 7)
        for x, y in ([each.to(run.device) for each in batch] for batch in loader):

            def backward(x=x, y=y):
                terms = tokens(out := model(x), y), out.square().mean(), tokens(out, y * 0 - 100)
                (loss := terms[0] + terms[1]).backward()
                found.append(report(run, *terms))
                return loss

            optimizer.step(backward) if closure else (backward(), optimizer.step())
        return model, *found

    def each_term(run, masked, plain, _):
        return run.average(masked) + run.average(plain)

    def nan_in_one_process(run, masked, _, empty):
        return run.average(masked + empty).isnan()

    def nan_for_another_reason(run, masked, *_):
        return run.average(masked + torch.nan).isnan()

    strict()
    assert_trains_as_one(functools.partial(script, report=nan_for_another_reason))
    assert_trains_as_one(functools.partial(script, report=each_term))
    assert_trains_as_one(functools.partial(script, report=each_term, closure=True))
    assert_trains_as_one(functools.partial(script, report=nan_in_one_process))
    with refused(r"over nothing on some rank.*dpl\.average\(term\)"):
        script(Together({}), lambda run, masked, plain, _: run.average(masked + plain))


@on_ranks("3-shm")
def test_a_declaration_for_another_model_leaves_the_average_of_a_loss_alone():
    def script(run):
        model, other = run.build(mlp), run.build(mlp)
        _kept = [
            run.wrap(torch.optim.SGD(model.parameters()), model),
            run.wrap(torch.optim.SGD(other.parameters()), other, loss_reduction="mean"),
        ]
        loader = (data.DataLoader if run.alone else dpl.DataLoader)(samples(run), 7)
        return [run.average(tokens(model(x), y)) for x, y in loader]

    assert_trains_as_one(script)
