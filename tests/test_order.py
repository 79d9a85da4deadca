from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trainer.cache.manifest import number_buckets
from trainer.parallel.mesh import Mesh
from trainer.training.order import BatchOrder

SHAPES = [(64, 64), (48, 80), (80, 48), (32, 128)]


def buckets_of(shapes):
    return np.array(number_buckets({"image": tuple(shape)} for shape in shapes.tolist())[0])


@st.composite
def orders(draw):
    samples = draw(st.lists(st.tuples(st.sampled_from(SHAPES), st.integers(1, 3)), min_size=1, max_size=30))
    shapes, repeats = (np.array(column, dtype=np.int32) for column in zip(*samples, strict=True))
    batch_size = draw(st.integers(1, 5))
    settings = {"seed": draw(st.integers(0, 2**70)), "global_batch_size": batch_size * draw(st.integers(1, 6))}
    return shapes, repeats, lambda: BatchOrder(buckets_of(shapes), repeats, batch_size=batch_size, **settings)


@given(orders())
def test_every_epoch_uses_every_sample_as_often_as_it_repeats(case):
    shapes, repeats, make = case
    order = make()
    batches = [batch for step in range(1, order.steps_for(3) + 1) for batch in order.global_batch(step)]
    assert all(0 < len(batch) <= order.batch_size and len({tuple(shapes[s]) for s in batch}) == 1 for batch in batches)
    length = order.micro_batches_per_epoch
    for epoch in range(3):
        used = Counter(sample for batch in batches[epoch * length : (epoch + 1) * length] for sample in batch)
        assert used == dict(enumerate(repeats))


@given(orders(), st.integers(1, 10**9), st.integers(1, 3), st.integers(1, 3), st.integers(1, 3))
def test_data_parallel_ranks_divide_the_step_and_context_ranks_share_it(case, step, replicate, shard, context):
    order = case[2]()
    every = [order.share(step, Mesh(replicate, shard, context, rank)) for rank in range(replicate * shard * context)]
    shares = every[::context]
    assert every == [share for share in shares for _ in range(context)]
    real = sorted((b.first_slot, b.samples, b.step_samples) for share in shares for b in share if not b.is_filler)
    assert real == [(b.first_slot, b.samples, b.step_samples) for b in order.share(step, Mesh())]
    assert real[0][2] == sum(len(samples) for _, samples, _ in real)
    assert {tuple(batch.is_last for batch in share) for share in shares} == {(False,) * (len(shares[0]) - 1) + (True,)}


@given(orders(), st.integers(1, 40))
def test_seeking_equals_replaying(case, step):
    replayed = case[2]()
    assert [replayed.global_batch(earlier) for earlier in range(1, step + 1)][-1] == case[2]().global_batch(step)


def test_order_version_1_is_pinned():
    """Checkpoints of earlier releases resume exactly only while this holds."""
    shapes, repeats = np.array(SHAPES[:2] * 4, dtype=np.int32), np.ones(8, dtype=np.int32)
    order = BatchOrder(buckets_of(shapes), repeats, seed=7, batch_size=3, global_batch_size=12)
    assert [order.global_batch(1), order.global_batch(2)] == [
        [[6], [5], [7, 3, 1], [0, 2, 4]],
        [[7, 5, 3], [4], [2, 6, 0], [1]],
    ]
    quantile, random = order.randomness(step=2, slot=5)
    assert (quantile * (1 << 23), round(float(random.standard_normal(dtype=np.float32)), 5)) == (2304010, 0.02953)
