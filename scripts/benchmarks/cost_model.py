"""A model, not a measurement, of a step on many hosts. docs/benchmarks.md explains it."""

import math
from typing import NamedTuple

BUCKETS = 16


class Job(NamedTuple):
    """Times are in seconds, for one rank with no communication."""

    forward_and_update: float
    backward: float
    gradient_bytes: float
    last_bucket: float = 1 / BUCKETS  # its share of the gradient


class Cluster(NamedTuple):
    """Rates are in bytes per second and direction."""

    hosts: int
    ranks_per_host: int
    network_rate: float
    rate_inside_host: float = math.inf
    latency: float = 0.0


def _ring(members: int, length: float, rate: float) -> float:
    return 2 * (members - 1) / members * length / rate


def transfer(job: Job, cluster: Cluster) -> float:
    inside = _ring(cluster.ranks_per_host, job.gradient_bytes, cluster.rate_inside_host)
    between = _ring(cluster.hosts, job.gradient_bytes, cluster.network_rate)
    # A bucket's header goes once along a tree, and its data twice.
    return inside + between + 3 * BUCKETS * cluster.latency * math.log2(cluster.hosts)


def step(job: Job, cluster: Cluster) -> float:
    sending = transfer(job, cluster)
    bound_by_compute = job.backward + job.last_bucket * sending
    bound_by_network = job.backward / BUCKETS + sending
    return job.forward_and_update + max(bound_by_compute, bound_by_network)
