"""Ordinary ways to write a training loop. Each is a script for `oracle.assert_trains_as_one`."""

import copy
import warnings

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau, StepLR
from torch.utils.checkpoint import checkpoint

from support.oracle import mean_loss, mlp, prepared, train

HABITS = {}
REFUSED_WITH_SHARDS = ("closure_with_lbfgs", "ranks_that_run_out_of_data")


def habit(script=None, *, tolerance=1e-9):
    if script is None:
        return lambda script: habit(script, tolerance=tolerance)
    HABITS[script.__name__] = script, tolerance
    return script


def gradients(model):
    return [None if p.grad is None else p.grad.detach().clone() for p in model.parameters()]


@habit
def plain_loop_with_clipping(run):
    model, optimizer = prepared(run, max_grad_norm=0.1)
    return train(run, model, optimizer), optimizer.grad_norm


@habit
def gradients_are_whole_after_backward_and_can_be_kept(run):
    model, optimizer = prepared(run)
    kept = []
    for _ in range(3):
        optimizer.zero_grad()
        mean_loss(model, run.batch()).backward()
        kept += [p.grad for p in model.parameters()]
    for only in model.parameters():  # one alias must be enough to keep the memory
        optimizer.zero_grad()
        mean_loss(model, run.batch()).backward()
        kept.append(only.grad.data)
    return kept


@habit
def zeroing_in_place_after_the_step(run):
    model, optimizer = prepared(run, max_grad_norm=0.1)
    for _ in range(4):
        mean_loss(model, run.batch()).backward()
        optimizer.step()
        model.zero_grad(set_to_none=False)
    return model


@habit
def schedulers_before_and_after_wrapping(run):
    model = run.build(mlp)
    optimizer = SGD(model.parameters(), lr=0.1, momentum=0.9)
    before = OneCycleLR(optimizer, 0.3, total_steps=8)
    run.wrap(optimizer, model)
    after, plateau = StepLR(optimizer, 2), ReduceLROnPlateau(optimizer, patience=0)
    for _ in range(6):
        optimizer.zero_grad()
        loss = mean_loss(model, run.batch())
        loss.backward()
        optimizer.step()
        before.step()
        after.step()
        plateau.step(run.average(loss))
    return model


@habit
def scheduler_after_wrapping_alone(run):
    model, optimizer = prepared(run)
    scheduler = StepLR(optimizer, 1, gamma=0.5)
    for _ in range(3):
        train(run, model, optimizer, 1)
        scheduler.step()
    return model


@habit
def state_loaded_on_the_first_rank_alone(run):
    earlier = run.build(mlp)
    saved = Adam(earlier.parameters(), lr=0.03, betas=(0.8, 0.9))
    mean_loss(earlier, run.whole(5, 6)).backward()
    saved.step()
    model = run.build(mlp)
    optimizer = Adam(model.parameters())
    if run.is_first:
        model.load_state_dict(earlier.state_dict())
        optimizer.load_state_dict(saved.state_dict())
    return train(run, model, run.wrap(optimizer, model))


@habit
def accumulation(run):
    model, optimizer = prepared(run, kind=SGD, max_grad_norm=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        for rows in (11, [5, 0, 1], 6):
            mean_loss(model, run.batch(rows)).backward()
        optimizer.step()
    return model


@habit
def accumulation_under_no_sync_with_changing_weights(run):
    model, optimizer = prepared(run, kind=SGD)
    for _ in range(3):
        optimizer.zero_grad()
        for rows in ([0, 4, 2], 6, [5, 1, 0]):
            x = run.batch(rows)
            with run.no_sync(optimizer):
                mean_loss(model, x).backward()
        mean_loss(model, run.batch([0, 7, 1])).backward()
        optimizer.step()
    return model


@habit
def every_pass_under_no_sync(run):
    model, optimizer = prepared(run, kind=SGD, max_grad_norm=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        with run.no_sync(optimizer):
            for rows in (11, 6):
                mean_loss(model, run.batch(rows)).backward()
        optimizer.step()
    return model


@habit
def a_skipped_local_pass_between_two_reduced_ones(run):
    model, optimizer = prepared(run, kind=SGD)
    for last in ([2, 5, 1], None):
        optimizer.zero_grad()
        mean_loss(model, run.batch()).backward()
        if len(x := run.batch([0, 3, 4])):
            with run.no_sync(optimizer):
                mean_loss(model, x).backward()
        if last:
            mean_loss(model, run.batch(last)).backward()
        optimizer.step()
    return model


@habit
def a_skipped_local_pass_on_gradients_that_outlast_the_step(run):
    model, optimizer = prepared(run, kind=SGD)
    for first, last in ([1, 1, 1], 6), ([0, 2, 1], [2, 5, 1]), ([3, 0, 0], None):
        if len(x := run.batch(first)):
            with run.no_sync(optimizer):
                mean_loss(model, x).backward()
        if last:
            mean_loss(model, run.batch(last)).backward()
        optimizer.step()
    return model


@habit
def torchs_own_clipping(run):
    model, optimizer = prepared(run, kind=SGD)
    norms = []
    for _ in range(3):
        optimizer.zero_grad()
        mean_loss(model, run.batch()).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        optimizer.step()
    return model, *norms


@habit
def editing_gradients_through_data_and_numpy(run):
    model, optimizer = prepared(run, kind=SGD, max_grad_norm=0.01)

    def fill(gradient):
        (gradient.numpy().fill if gradient.is_cpu else gradient.data.fill_)(0.5)

    for edit in (lambda g: g.data.clamp_(max=0.01), fill, torch.sum):
        optimizer.zero_grad()
        mean_loss(model, run.batch()).backward()
        edit(model[0].weight.grad)
        optimizer.step()
    return model


def _trained_in_own_buffer(run, buffer, view_for):
    model, optimizer = prepared(run, kind=SGD, max_grad_norm=0.1)
    for index, parameter in enumerate(model.parameters()):
        parameter.grad = view_for(index, parameter)
    seen = []
    for rows in (11, 6, [0, 4, 2], 5):
        buffer.zero_()
        mean_loss(model, run.batch(rows)).backward()
        seen.append(buffer.clone())
        buffer.data.mul_(2)
        optimizer.step()
    return model, *seen


@habit
def gradients_as_views_of_a_flat_buffer(run):
    flat = run.whole(6, 63)
    return _trained_in_own_buffer(run, flat, lambda i, p: flat[i, : p.numel()].view_as(p))


@habit
def gradients_as_views_with_gaps_or_in_another_order(run):
    table = run.whole(6, 9, 9)

    def view_for(index, parameter):
        rows, *columns = parameter.shape
        if index == 0:
            return table[0, : columns[0]].t()
        return table[index, :rows, slice(*columns) if columns else 0]

    with warnings.catch_warnings(action="ignore"):  # of torch, that this layout is slow
        return _trained_in_own_buffer(run, table, view_for)


@habit
def gradients_kept_in_a_list_and_zeroed_there(run):
    model, optimizer = prepared(run, kind=SGD)
    train(run, model, optimizer, 1)
    kept = [p.grad for p in model.parameters()]
    for _ in range(3):
        torch._foreach_zero_(kept)
        mean_loss(model, run.batch()).backward()
        optimizer.step()
    return model, *kept


@habit
def later_hooks_that_scale_gradients(run):
    """Each way goes past the version counter, and begins once buckets are under way."""

    def halve(parameter):
        parameter.grad.data.mul_(0.5)

    def halve_the_last_layer(_):
        halve(model[4].weight)

    def unscale_the_last_layer(_):
        overflow, factor = torch.tensor([0.0, 0.5], device=run.device).split(1)
        torch._amp_foreach_non_finite_check_and_unscale_([model[4].bias.grad], overflow, factor)

    def halve_the_aliases(_):
        while aliases:
            aliases.pop().mul_(0.5)

    model, optimizer = prepared(run, kind=SGD)
    first, aliases = model[0].weight, []
    for hooks in (
        [(parameter, halve) for parameter in model.parameters()],
        [(first, halve_the_last_layer)],
        [(first, unscale_the_last_layer)],
        [(model[4].bias, lambda p: aliases.append(p.grad.data)), (first, halve_the_aliases)],
    ):
        train(run, model, optimizer, 2)
        handles = [parameter.register_post_accumulate_grad_hook(hook) for parameter, hook in hooks]
        train(run, model, optimizer, 2)
        for handle in handles:
            handle.remove()
    return model


def _scaled_training(run, fused):
    model = run.build(lambda: mlp(dtype=torch.float32))
    optimizer = SGD(model.parameters(), lr=0.1, momentum=0.9, fused=fused)
    run.wrap(optimizer, model, **({} if run.alone else {"max_grad_norm": 0.1}))
    scaler = torch.amp.GradScaler(run.device.type, init_scale=1024.0, growth_interval=2)
    for step in range(6):
        whole = run.whole(11, 6, dtype=torch.float32)
        whole[-1, 1] = torch.inf if step == 2 else 0  # an overflow on the last rank alone
        optimizer.zero_grad()
        scaler.scale(mean_loss(model, run.take(whole, run.counts(11)))).backward()
        if run.alone:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
    return model, scaler.get_scale()


@habit(tolerance=1e-5)
def grad_scaler_with_clipping(run):
    return _scaled_training(run, fused=False)


@habit(tolerance=1e-5)
def grad_scaler_with_clipping_and_a_fused_optimizer(run):
    return _scaled_training(run, fused=True)


@habit(tolerance=5e-3)
def autocast(run):
    def loss(model, x):
        with torch.autocast(run.device.type, torch.bfloat16):
            return mean_loss(model, x)

    model, optimizer = prepared(run, lambda: mlp(dtype=torch.float32), SGD)
    return train(run, model, optimizer, loss=loss, dtype=torch.float32)


class Experts(nn.Module):
    """A sample's first value picks its expert. The last expert is never picked."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(mlp(6, 4, 3) for _ in range(5))

    def forward(self, x):
        picks = torch.bucketize(x[:, 0].contiguous(), x.new_tensor([-1.2, 0, 1.2]))
        return torch.stack([self.experts[pick](row) for pick, row in zip(picks, x, strict=True)])


@habit
def parameters_that_some_ranks_or_none_use(run):
    model, optimizer = prepared(run, Experts, max_grad_norm=0.3)
    return train(run, model, optimizer, 8, rows=run.ranks + 2), *gradients(model)


@habit
def an_optimizer_that_some_ranks_do_not_reach(run):
    model = run.build(Experts)
    optimizers = [run.wrap(AdamW(e.parameters(), lr=0.05), model) for e in model.experts]
    for _ in range(5):
        model.zero_grad()
        mean_loss(model, run.batch(4)).backward()
        for optimizer in optimizers:
            optimizer.step()
    return model


@habit
def freezing_and_unfreezing(run):
    model = run.build(mlp)
    model[0].requires_grad_(False)
    optimizer = run.wrap(AdamW(model.parameters(), lr=0.05), model)
    train(run, model, optimizer, 2)
    model[0].requires_grad_(True)
    model[2].requires_grad_(False)
    train(run, model, optimizer, 2)
    return train(run, model.requires_grad_(True), optimizer)


@habit
def layers_added_during_training(run):
    model, optimizer = prepared(run, max_grad_norm=0.2)
    train(run, model, optimizer, 2)
    model.append(run.build(lambda: mlp(3, 2)))
    optimizer.add_param_group({"params": model[-1].parameters(), "lr": 0.01})
    return train(run, model, optimizer)


@habit
def a_parameter_appended_to_a_group_by_hand(run):
    model, optimizer = prepared(run)
    train(run, model, optimizer, 2)
    gain = nn.Parameter(torch.ones(3, dtype=torch.float64, device=run.device))
    optimizer.param_groups[0]["params"].append(gain)
    train(run, lambda x: model(x) * gain, optimizer)
    return model, gain


@habit
def shared_weights_and_a_parameter_outside_the_model(run):
    model = run.build(lambda: mlp(6, 6, 6, 3))
    model[2].weight = model[0].weight
    gain = run.build(lambda: nn.Parameter(torch.rand((), dtype=torch.float64)))
    groups = [{"params": model.parameters()}, {"params": [gain], "weight_decay": 0}]
    optimizer = run.wrap(AdamW(groups, lr=0.05), model, max_grad_norm=0.1)
    train(run, lambda x: model(x) * gain, optimizer)
    return model, gain


@habit
def two_parameters_whose_gradients_are_one_tensor(run):
    model = run.build(lambda: nn.ParameterList(torch.rand(18).double() for _ in range(2)))
    optimizer = run.wrap(SGD(model, lr=0.1), model)
    train(run, lambda x: x @ (model[0].view(6, 3) + model[1].view(6, 3)), optimizer)
    return model


def _look_up(model, x):
    return model[1](model[0]((x * 3).long() % 20).sum(1))


@habit
def sparse_embeddings(run):
    model = run.build(lambda: nn.Sequential(nn.Embedding(20, 6, sparse=True).double(), mlp()))
    sparse = run.wrap(torch.optim.SparseAdam(model[0].parameters(), lr=0.05), model)
    dense = run.wrap(Adam(model[1].parameters(), lr=0.05), model)
    for rows in (11, [0, 4, 2], 5):
        model.zero_grad()
        for _ in range(2):
            mean_loss(lambda x: _look_up(model, x), run.batch(rows)).backward()
        assert model[0].weight.grad.is_sparse
        sparse.step()
        dense.step()
    return model


@habit
def large_dense_embeddings(run):
    def make():
        words, bags = nn.Embedding(500, 6, padding_idx=0), nn.EmbeddingBag(300, 6)
        return nn.ModuleList([words, bags, nn.Embedding(3, 6), mlp()]).double()

    def loss(x):
        ids = (x * 90).long()
        mixed = words(ids[:, 0] % 500) + bags(ids % 300) + kinds(ids[:, 1] % 3)
        # NaN at weight 0, in rows that no rank with data has used.
        return head(mixed).square().mean() + (0 if len(x) else words.weight[7].sum() * torch.nan)

    model, optimizer = prepared(run, make, max_grad_norm=0.1)
    words, bags, kinds, head = model
    seen = []
    for rows in (11, [0, 4, 2], 5):
        optimizer.zero_grad(set_to_none=rows != 5)
        with run.no_sync(optimizer):
            loss(run.batch(7)).backward()
        loss(run.batch(rows)).backward()
        loss(run.batch(rows)).backward()
        seen += gradients(model)
        optimizer.step()
    optimizer.zero_grad()
    (loss(run.batch()) + words.weight.square().mean()).backward()  # reaches every row
    return model, *seen, *gradients(model)


@habit
def sparse_and_dense_gradients_clipped_together(run):
    model, optimizer = prepared(
        run,
        lambda: nn.Sequential(nn.Embedding(20, 6, sparse=True).double(), mlp()),
        SGD,
        max_grad_norm=0.05,
    )
    train(run, lambda x: _look_up(model, x), optimizer)
    return model


@habit(tolerance=2e-2)
def several_dtypes(run):
    dtypes = torch.float64, torch.bfloat16, torch.float32, torch.float16, torch.complex128
    model, optimizer = prepared(
        run, lambda: nn.ModuleList(nn.Linear(6, 3, dtype=d) for d in dtypes), SGD, max_grad_norm=1
    )
    train(run, lambda x: sum(m(x.to(m.weight.dtype)).real.double() for m in model), optimizer)
    return model


@habit
def channels_last(run):
    def make():
        layers = nn.Conv2d(3, 5, 2), nn.Tanh(), nn.Conv2d(5, 4, 3), nn.Flatten()
        return nn.Sequential(*layers).double().to(memory_format=torch.channels_last)

    model, optimizer = prepared(run, make, max_grad_norm=0.1)
    for rows in (7, [0, 3, 2], 6):
        optimizer.zero_grad()
        if len(x := run.batch(rows, 3, 4, 4)):
            model(x).square().mean().backward()
        optimizer.step()
        assert model[0].weight.grad.stride() == model[0].weight.stride()
    return model


@habit
def generator_and_discriminator(run):
    generator, generator_optimizer = prepared(run, lambda: mlp(6, 8, 6))
    critic, critic_optimizer = prepared(run, max_grad_norm=0.2)
    for _ in range(3):
        x = run.batch()
        fake = generator(x)
        critic_optimizer.zero_grad()
        critic(x).mean().backward()
        critic(fake.detach()).neg().mean().backward()
        critic_optimizer.step()
        generator_optimizer.zero_grad()
        critic(fake).mean().backward()
        generator_optimizer.step()
    return generator, critic


@habit
def two_optimizers_that_share_a_layer(run):
    model = run.build(mlp)
    front = run.wrap(Adam(model[:3].parameters(), lr=0.05), model, max_grad_norm=0.1)
    back = run.wrap(SGD(model[2:].parameters(), lr=0.1, momentum=0.5), model, max_grad_norm=0.05)
    for _ in range(3):
        model.zero_grad()
        with run.no_sync(front):
            mean_loss(model, run.batch()).backward()
        mean_loss(model, run.batch(7)).backward()
        front.step()
        back.step()
    return model


@habit
def a_new_optimizer_for_the_same_model(run):
    model, optimizer = prepared(run)
    train(run, model, optimizer, 2)
    optimizer = run.wrap(SGD(model[2:].parameters(), lr=0.1), model, max_grad_norm=0.1)
    return train(run, model, optimizer)


@habit
def checkpointing_with_a_layer_used_twice(run):
    model, optimizer = prepared(run, lambda: nn.ModuleList([mlp(6, 6), mlp(6, 6), mlp()]))
    for reentrant in (True, False):

        def forward(x, reentrant=reentrant):
            x = x.clone().requires_grad_()
            for layer in (model[0], model[1], model[0], model[2]):
                x = checkpoint(layer, x, use_reentrant=reentrant)
            return x

        train(run, forward, optimizer, 3)
    return model


@habit
def gradient_penalty(run):
    def loss(model, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return mean_loss(model, x) + slope.square().sum(1).mean()

    return train(run, *prepared(run), loss=loss)


@habit
def differentiating_the_reduced_gradient(run):
    model, optimizer = prepared(run, kind=SGD)
    for _ in range(3):
        optimizer.zero_grad()
        with warnings.catch_warnings(action="ignore"):
            mean_loss(model, run.batch()).backward(create_graph=True)
        penalty = sum(p.grad.square().sum() for p in model.parameters())
        optimizer.zero_grad()
        penalty.backward()
        optimizer.step()
    return model


@habit
def gradients_assigned_by_hand(run):
    model, optimizer = prepared(run, max_grad_norm=0.1)
    for rows in (11, [0, 2, 3]):
        found = torch.autograd.grad(mean_loss(model, run.batch(rows)), model.parameters())
        for parameter, gradient in zip(model.parameters(), found, strict=True):
            parameter.grad = gradient
        optimizer.step()
    return model


@habit
def retained_graph_and_chosen_inputs(run):
    model, optimizer = prepared(run)
    for _ in range(3):
        optimizer.zero_grad()
        loss = mean_loss(model, run.batch())
        loss.backward(retain_graph=True, inputs=list(model[2].parameters()))
        loss.backward()
        optimizer.step()
    return model


@habit(tolerance=1e-5)  # a compiled optimizer takes its bias corrections in float32
def compiled_model_and_step(run):
    model, optimizer = prepared(run, max_grad_norm=0.1)
    compiled = torch.compile(model, backend="aot_eager", dynamic=True)

    @torch.compile(backend="eager")
    def finish(loss):
        loss.backward()
        optimizer.step()

    for _ in range(3):
        optimizer.zero_grad()
        finish(mean_loss(compiled, run.batch()))
    torch.compiler.reset()
    return model


@habit
def a_pass_that_raises_is_made_again(run):
    def fail(_):
        raise MemoryError

    model, optimizer = prepared(run)
    for _ in range(3):
        hidden = model[0](run.batch())
        hidden.register_hook(fail)
        try:
            model[1:](hidden).mean().backward()
        except MemoryError:
            train(run, model, optimizer, 1)
    return model


@habit
def a_rank_with_no_data_skips_its_pass(run):
    model, optimizer = prepared(run, kind=SGD, max_grad_norm=0.3)
    losses = []
    for rows in ([0, 4, 2], 5, [3, 0, 0], [0, 1, 0]):
        loss = torch.tensor(torch.nan, dtype=torch.float64, device=run.device)
        if len(x := run.batch(rows)):
            optimizer.zero_grad()
            loss = mean_loss(model, x)
            loss.backward()
            nn.utils.clip_grad_value_(model.parameters(), 0.05)
        if rows == [3, 0, 0]:
            losses.append(run.average(loss))
        optimizer.step()
    return model, *losses


@habit
def closure_with_lbfgs(run):
    model = run.build(mlp)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    run.wrap(optimizer, model)
    losses = []
    for _ in range(2):

        def closure(x=run.batch()):  # noqa: B008
            optimizer.zero_grad()
            loss = mean_loss(model, x)
            loss.backward()
            return loss

        losses.append(optimizer.step(closure))
    return model, *losses


@habit
def closure_with_adam(run):
    model, optimizer = prepared(run)

    def closure():
        optimizer.zero_grad()
        loss = mean_loss(model, run.batch())
        loss.backward()
        return loss

    return model, *(optimizer.step(closure=closure) for _ in range(3))


@habit
def a_copy_of_the_model_as_a_moving_average(run):
    model, optimizer = prepared(run)
    average = copy.deepcopy(model)
    for _ in range(3):
        train(run, model, optimizer, 1)
        torch._foreach_lerp_(
            [p.data for p in average.parameters()], [p.data for p in model.parameters()], 0.5
        )
    if run.is_first:
        mean_loss(average, run.whole(3, 6)).backward()  # must not wait for the other ranks
    return average


@habit
def ranks_that_run_out_of_data(run):
    model = run.build(mlp)
    optimizer = run.wrap(AdamW(model.parameters(), lr=0.05), model, max_grad_norm=0.2)
    scheduler = StepLR(optimizer, 2, gamma=0.5)
    for plan in ([[3, 4, 2], [0, 2, 5], [0, 3, 0]], [[1, 1, 1], [4, 0, 0], [2, 0, 0]]):
        batches = [(counts, run.whole(2, sum(run.counts(counts)), 6)) for counts in plan]
        with run.join(scheduler):
            for counts, (first, second) in batches:
                if not run.takes_part(counts):
                    break
                with run.no_sync(optimizer):
                    mean_loss(model, run.take(first, run.counts(counts))).backward()
                loss = mean_loss(model, run.take(second, run.counts(counts)))
                loss.backward()
                run.average(loss)
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
    return train(run, model, optimizer, 1), scheduler.last_epoch
