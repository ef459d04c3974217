"""A contrastive loss that takes its negatives from one rank's share is refused."""

import functools

import torch
from torch.nn import functional as F
from torch.utils import data
from torch.utils.checkpoint import checkpoint

import dpl
from support.oracle import Together, assert_trains_as_one, mlp
from support.ranks import on_ranks
from support.told import refused


def contrast(a, b):
    scores = F.normalize(a) @ F.normalize(b).T / 0.1
    places = torch.arange(len(a))
    return F.cross_entropy(scores, places) + F.cross_entropy(scores.T, places)


@on_ranks("3-shm")
def test_in_batch_negatives_on_a_share_are_refused():
    def script(run, loss, **options):
        model = run.build(mlp)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model, **options)
        loader = (data.DataLoader if run.alone else dpl.DataLoader)(run.whole(18, 6), 9)
        for x in loader:
            optimizer.zero_grad()
            loss(
                model,
                x,
                (lambda t: t) if run.alone else functools.partial(loader.gather, grad=True),
            ).backward()
            optimizer.step()
        return model

    def by_cosine(model, x, _):
        scores = F.cosine_similarity(model(x)[:, None], model(x.flip(1))[None], dim=-1)
        return F.cross_entropy(scores, torch.arange(len(x)))

    def on_share(model, x, _):
        return contrast(model(x), model(x.flip(1)))

    def checkpointed(model, x, _):
        hidden = functools.partial(checkpoint, model, use_reentrant=True)
        return on_share(hidden, x.clone().requires_grad_(), None)

    def frozen_keys(model, x, _):
        return contrast(model(x), x[:, :3])

    def gathered(model, x, gather):
        return contrast(gather(model(x)), gather(model(x.flip(1))))

    def classifier(model, x, _):
        """It has as many classes as a share has rows, and their labels come in order."""
        scores = model(x) @ F.normalize(model[-1].weight[:, :3]).T
        return F.cross_entropy(scores, torch.arange(len(x)) % 3)

    for loss in on_share, by_cosine, checkpointed, frozen_keys:
        with refused(r"gather\(embeddings, grad=True\)"):
            script(Together({}), loss)
    script(Together({}), on_share, loss_reduction="mean")
    for loss in gathered, classifier:
        assert_trains_as_one(functools.partial(script, loss=loss))
