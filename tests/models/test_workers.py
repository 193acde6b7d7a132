import socket

import numpy as np
import pytest

from freshrank_models.distributed.workers import LostWorkerError
from tests.threaded_workers import together


@pytest.mark.parametrize("size", [2, 5])
def test_arrays_of_any_length_arrive_whole_even_if_no_socket_can_hold_them(size):
    def message(source, target):
        return np.full(((source + 2 * target) % 3 * 1_000_000, 2), 10 * source + target, np.float32)

    def swap(workers):
        received = workers.exchange([message(workers.rank, target) for target in range(size)])
        return [np.array_equal(own, message(source, workers.rank)) for source, own in enumerate(received)]

    assert together(size, swap) == [[True] * size] * size


def test_a_sum_is_the_same_on_every_worker_even_if_there_are_more_workers_than_entries():
    sums = together(3, lambda workers: workers.summed(np.array([1.0, 2.0]) * 10**workers.rank).tolist())
    assert sums == [[111, 222]] * 3


def test_a_caller_without_the_secret_is_not_taken_for_a_worker():
    def call(addresses):
        for said in (b"", bytes(32) + bytes([1, 0, 0, 0, 0, 0, 0, 0])):
            with socket.create_connection(addresses[0]) as stranger:
                stranger.sendall(said)

    assert together(2, lambda workers: workers.each([workers.rank]).tolist(), call) == [[[0], [1]]] * 2


def test_an_all_to_all_sends_each_worker_only_its_own_part():
    def swap(workers):
        return np.concatenate(workers.all_to_all(10 * workers.rank + np.arange(3))).tolist()

    assert together(3, swap) == [[0, 10, 20], [1, 11, 21], [2, 12, 22]]


def test_a_worker_that_ends_is_missed_at_once():
    with pytest.raises(LostWorkerError):
        together(2, lambda workers: workers.rank or workers.each([1]))
