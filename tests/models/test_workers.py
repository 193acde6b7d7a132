import socket
from unittest.mock import patch

import numpy as np
import pytest
import tensorflow as tf

from freshrank.errors import PermanentError
from freshrank_models.distributed.devices import DeviceCollectives, can_keep_to_loopback
from freshrank_models.distributed.workers import LostWorkerError, WorkerGroup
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
    sums = together(3, lambda workers: workers.summed(tf.constant([1.0, 2.0]) * 10**workers.rank).numpy().tolist())
    assert sums == [[111, 222]] * 3


def test_a_caller_without_the_secret_is_not_taken_for_a_worker():
    def call(addresses):
        for said in (b"", bytes(32) + bytes([1, 0, 0, 0, 0, 0, 0, 0])):
            with socket.create_connection(addresses[0]) as stranger:
                stranger.sendall(said)

    assert together(2, lambda workers: workers.each([workers.rank]).tolist(), call) == [[[0], [1]]] * 2


@pytest.mark.parametrize(("is_confined", "servers"), [(False, 0), (True, 2)])
def test_tensorflows_server_is_not_started_where_others_could_reach_it(monkeypatch, is_confined, servers):
    monkeypatch.delattr(socket, "SO_BINDTODEVICE", raising=False)
    with patch.object(DeviceCollectives, "join", return_value=None) as start:
        sums = together(2, lambda own: own.summed(tf.ones(1)).numpy()[0], on_devices=True, is_confined=is_confined)
    assert start.call_count == servers
    assert sums == [2, 2]


def test_workers_on_several_hosts_cannot_be_kept_to_loopback():
    assert not can_keep_to_loopback([("127.0.0.1", 1), ("192.0.2.1", 1)])


def test_a_swap_that_returns_its_input_is_caught_before_training(monkeypatch):
    together(3, WorkerGroup.require_sound)
    monkeypatch.setattr(WorkerGroup, "all_to_all", lambda _, tensor: tensor)
    with pytest.raises(PermanentError, match="do not exchange tensors correctly"):
        together(3, WorkerGroup.require_sound)


def test_a_worker_that_ends_is_missed_at_once():
    with pytest.raises(LostWorkerError):
        together(2, lambda workers: workers.rank or workers.each([1]))
