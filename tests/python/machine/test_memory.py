"""What the kernel gives back on demand counts as available."""

import pytest

from runtime.machine import read_machine
from support.machine_tree import GIB, write_cgroup_v2, write_files, write_machine


def with_arc(root, size, minimum):
    rows = {"hits": 7, "c": size, "c_min": minimum, "c_max": 99, "size": size, "l2_size": 500}
    lines = ["9 1 0x01 147 39984 2719310 1234567", f"{'name':31} type data"]
    lines += [f"{name:31} 4    {gib * GIB}" for name, gib in rows.items()]
    return write_files(root, {"proc/spl/kstat/zfs/arcstats": "\n".join(lines)})


@pytest.mark.parametrize(("size", "expected"), [(28, 32), (4, 8), (1, 8)])
def test_the_zfs_cache_above_its_minimum(size, expected, tmp_path):
    machine = read_machine(with_arc(write_machine(tmp_path, [2, 2], free=[2, 6]), size, 4))
    assert machine.available_memory == expected * GIB
    assert [node.available_memory / GIB for node in machine.nodes] == [
        expected / 4,
        expected * 0.75,
    ]


def test_the_zfs_cache_on_a_kernel_without_nodes(tmp_path):
    write_files(tmp_path, {"proc/meminfo": "MemAvailable: 1048576 kB"})
    assert read_machine(with_arc(tmp_path, 28, 4)).available_memory == 25 * GIB


def test_a_cpuset_gets_only_its_nodes_share_of_the_zfs_cache(tmp_path):
    write_machine(tmp_path, [2, 2], free=[4, 4], mems="1")
    assert read_machine(with_arc(tmp_path, 28, 4)).available_memory == 16 * GIB


def test_a_group_gets_back_its_page_cache_and_slab_but_no_more_than_its_limit(tmp_path):
    stat = {"active_file": 1, "inactive_file": 2, "slab_reclaimable": 1, "shmem": 2, "file": 5}
    files = {"memory.max": 10 * GIB, "memory.current": 9 * GIB}
    files["memory.stat"] = "\n".join(f"{name} {gib * GIB}" for name, gib in stat.items())
    write_cgroup_v2(with_arc(write_machine(tmp_path, free=[1]), 28, 4), files)
    assert read_machine(tmp_path).available_memory == 5 * GIB


def test_a_node_s_reclaimable_kernel_memory_counts_once(tmp_path):
    sizes = {"MemTotal": 32, "MemFree": 1, "KReclaimable": 3, "SReclaimable": 2}
    meminfo = "\n".join(f"Node 0 {name}: {gib << 20} kB" for name, gib in sizes.items())
    write_files(write_machine(tmp_path), {"sys/devices/system/node/node0/meminfo": meminfo})
    assert read_machine(tmp_path).available_memory == 4 * GIB
