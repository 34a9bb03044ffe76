"""Each injected fault has the effect that it names, and `clear` ends it."""

import os

import pytest
from cuda.bindings import driver

from tests.virtual_node import faults

from . import gpu
from .gpu import launch, ok, refused

pytestmark = pytest.mark.usefixtures("node")


def peer_memory() -> int:
    """Zeroed memory of device 1 that device 0, which is left current, can reach."""
    gpu.start()
    address = gpu.mapped(1)
    gpu.grant(address, 0)
    ok(driver.cuMemsetD8(address, 0, 4096))
    gpu.synchronize()
    return address


def test_a_call_fails_once_or_always() -> None:
    gpu.start()
    faults.fail("cuMemAlloc", 2, nth=2)
    assert [int(driver.cuMemAlloc(8)[0]) for _ in range(3)] == [0, 2, 0]
    faults.fail("cuMemAlloc", 801)
    assert [int(driver.cuMemAlloc(8)[0]) for _ in range(2)] == [801, 801]
    faults.clear()
    ok(driver.cuMemAlloc(8))
    with pytest.raises(ValueError, match="no call named"):
        faults.fail("cuMemAllocate")


def test_one_directed_pair_loses_peer_access() -> None:
    gpu.start()
    faults.no_peer_access(0, 1)
    assert [ok(driver.cuDeviceCanAccessPeer(*pair)) for pair in ((0, 1), (1, 0), (0, 2))] == [0, 1, 1]
    gpu.grant(gpu.mapped(0), 1)
    with refused("INVALID_DEVICE"):
        gpu.grant(gpu.mapped(1), 0)


def test_peer_writes_are_dropped_and_local_ones_are_not() -> None:
    peer, local = peer_memory(), gpu.zeros(1)
    faults.drop_peer_writes()
    for address in (peer, local):
        launch("store", address, 1)
        launch("add", address, 1)
    assert gpu.read(peer) + gpu.read(local) == [0, 2]


def test_peer_reads_go_stale() -> None:
    peer, local = peer_memory(), gpu.zeros(1)
    faults.stale_peer_reads()
    for value in (1, 2):
        launch("store", peer, value)
        launch("copy", local, peer)
    assert gpu.read(local) == [1]
    faults.clear()
    launch("copy", local, peer)
    assert gpu.read(local) == [2]


def test_a_stall_stops_a_kernel_after_so_many_peer_stores() -> None:
    peer = peer_memory()
    gpu.grant(peer, 1)
    faults.stall(after_peer_stores=37, device=0)
    launch("store", peer, 1, blocks=2, threads=32)
    gpu.wait_until(faults.is_stalled)
    gpu.start(1)
    assert sum(gpu.read(peer, 64)) == 37
    faults.resume()
    gpu.start(0)
    assert sum(gpu.read(peer, 64)) == 64


def test_a_device_error_ends_a_spinning_kernel_on_that_device_only() -> None:
    gpu.start()
    launch("await", gpu.zeros(1), 1)
    gpu.wait_until(lambda: faults.counters().runs["await"])
    faults.device_error(device=0)
    with refused("ILLEGAL_ADDRESS"):
        gpu.synchronize()
    gpu.start(1)
    gpu.synchronize()


def test_skipped_launches_are_counted_but_do_not_run() -> None:
    gpu.start()
    word = gpu.zeros(1)
    faults.skip_launches()
    launch("store", word, 1)
    assert gpu.read(word) == [0]
    assert faults.counters().launches == {"store": 1}


def test_leaks_are_counted() -> None:
    gpu.start()
    address = gpu.mapped(0)
    ok(driver.cuMemFree(gpu.zeros(1)))
    ok(driver.cuStreamDestroy(gpu.new_stream()))
    assert faults.counters().live == {"handles": 1, "reservations": 1, "mappings": 1}
    ok(driver.cuMemUnmap(address, gpu.GRANULE))
    assert faults.counters().live == {"handles": 1, "reservations": 1}
    assert faults.counters().total["allocations"] == faults.counters().total["streams"] == 1


def test_the_environment_gives_faults_to_one_rank_or_device() -> None:
    lines = "rank=1 fail cuMemAlloc 2;rank=0 fail cuStreamCreate;device=2 no_peer_access"
    os.environ.update(RANK="1", VIRTUAL_NODE_FAULTS=lines)
    gpu.start()
    gpu.new_stream()
    with refused("OUT_OF_MEMORY"):
        ok(driver.cuMemAlloc(8))
    assert [ok(driver.cuDeviceCanAccessPeer(source, 0)) for source in (1, 2)] == [1, 0]


def test_visible_devices_may_be_permuted_and_named_by_uuid() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = "2,GPU-10203040-5060,7,1"
    gpu.start()
    assert ok(driver.cuDeviceGetCount()) == 2
    assert [ok(driver.cuDeviceGetUuid(ordinal)).bytes[0] for ordinal in (0, 1)] == [0x12, 0x10]
