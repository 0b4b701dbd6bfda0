import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from runtime.machine import read_machine
from support.machine_tree import GIB, write_cgroup_v2, write_files, write_machine


def planned_cpus(machine):
    return {cpu for team in machine.plan_teams(None) for worker in team.workers for cpu in worker}


def test_this_machine_agrees_with_the_system_calls():
    machine = read_machine()
    assert planned_cpus(machine) == os.sched_getaffinity(0)
    assert 0 < machine.available_memory <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def test_without_proc_and_sys_the_system_calls_decide(tmp_path):
    machine = read_machine(tmp_path)
    assert planned_cpus(machine) == os.sched_getaffinity(0)
    assert machine.available_memory > 0


def test_a_kernel_without_numa_has_one_node(tmp_path):
    shutil.rmtree(write_machine(tmp_path, [2, 2]) / "sys/devices/system/node")
    (team,) = read_machine(tmp_path).plan_teams(None)
    assert (team.node, len(team.workers), team.available_memory) == (None, 4, 32 * GIB)


def test_offline_cpus_in_the_mask_are_left_out(tmp_path):
    write_machine(tmp_path, [4], affinity="0-255")
    write_files(tmp_path, {"sys/devices/system/cpu/online": "0-1,3"})
    assert planned_cpus(read_machine(tmp_path)) == {0, 1, 3}


def test_node_ids_may_have_gaps(tmp_path):
    write_machine(tmp_path, [1, 1, 1], free=[4, 0, 4], mems="0,8", distance=lambda a, b: 30 - b)
    nodes = tmp_path / "sys/devices/system/node"
    (nodes / "node2").rename(nodes / "node8")
    teams = read_machine(tmp_path).plan_teams(None)
    assert [(team.node, team.workers) for team in teams] == [(0, [[0]]), (8, [[1], [2]])]


@pytest.mark.parametrize("damage", [None, b"", b"\xff\xfe 3- - : x\n", b"0-99999999999"])
def test_any_one_damaged_file_still_gives_a_plan(tmp_path, damage):
    write_machine(tmp_path, [2, 2], smt=2)
    write_cgroup_v2(tmp_path, {"cpu.max": "800000 100000", "memory.max": 8 * GIB})
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        whole = path.read_bytes()
        path.unlink()
        if damage is not None:
            path.write_bytes(damage)
        machine = read_machine(tmp_path)
        assert planned_cpus(machine), path
        assert machine.available_memory >= 8 * GIB, path
        path.write_bytes(whole)


def test_the_affinity_is_the_calling_thread_s():
    def cores_when_pinned(cpu):
        os.sched_setaffinity(0, {cpu})
        return [core for node in read_machine().nodes for core in node.cores]

    cpu = max(os.sched_getaffinity(0))
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(cores_when_pinned, cpu).result() == [(cpu,)]
