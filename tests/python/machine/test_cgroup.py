import pytest

from runtime.machine import read_machine
from support.machine_tree import GIB, write_cgroup_v1, write_cgroup_v2, write_machine

V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def root(tmp_path):
    return write_machine(tmp_path, [32, 32], free=[64, 64])


def test_a_quota_of_one_and_a_half_on_64_cores(root):
    machine = read_machine(write_cgroup_v2(root, {"cpu.max": "150000 100000"}))
    assert machine.usable_threads == 2
    workers = [team.workers for team in machine.plan_teams(None)]
    assert workers == [[list(range(32))], [list(range(32, 64))]]


@pytest.mark.parametrize(
    ("budget", "threads"),
    [("max 100000", 64), ("1000 100000", 1), ("9000000 100000", 64), ("5 0", 64), ("?", 64)],
)
def test_threads_stay_between_one_and_the_cores(root, budget, threads):
    assert read_machine(write_cgroup_v2(root, {"cpu.max": budget})).usable_threads == threads


def test_v2_takes_the_tightest_ancestor(root):
    files = {
        "pod/cpu.max": "300000 100000",
        "pod/app/cpu.max": "400000 50000",
        "other/cpu.max": "100000 100000",
        "pod/memory.max": 10 * GIB,
        "pod/memory.current": 7 * GIB,
        "pod/app/memory.max": 8 * GIB,
        "pod/app/memory.current": 1 * GIB,
    }
    machine = read_machine(write_cgroup_v2(root, files, "/pod/app"))
    assert (machine.usable_threads, machine.available_memory) == (3, 3 * GIB)
    assert [team.available_memory for team in machine.plan_teams(None)] == [3 * GIB] * 2


def test_v2_counts_page_cache_but_not_shared_memory_as_available(root):
    stat = f"file {6 * GIB}\nshmem {GIB}\nactive_file {2 * GIB}\ninactive_file {3 * GIB}"
    stat += f"\nslab_reclaimable {GIB}\nslab_unreclaimable {GIB // 2}"
    files = {"memory.max": 8 * GIB, "memory.current": 8 * GIB, "memory.stat": stat}
    assert read_machine(write_cgroup_v2(root, files)).available_memory == 6 * GIB


@pytest.mark.parametrize(("high", "available"), [("max", 128), (6 * GIB, 4), (GIB, 0)])
def test_v2_throttling_threshold_is_a_limit(root, high, available):
    files = {"memory.max": "max", "memory.high": high, "memory.current": 2 * GIB}
    assert read_machine(write_cgroup_v2(root, files)).available_memory == available * GIB


def test_v1_takes_the_tightest_ancestor(root):
    files = {
        "cpu,cpuacct/job/cpu.cfs_quota_us": 400000,
        "cpu,cpuacct/job/cpu.cfs_period_us": 100000,
        "cpu,cpuacct/job/step/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/job/step/cpu.cfs_period_us": 100000,
        "memory/job/memory.limit_in_bytes": 8 * GIB,
        "memory/job/memory.usage_in_bytes": 6 * GIB,
        "memory/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {3 * GIB}",
        "memory/job/step/memory.limit_in_bytes": V1_UNLIMITED,
    }
    machine = read_machine(write_cgroup_v1(root, files, "/job/step"))
    assert (machine.usable_threads, machine.available_memory) == (4, 5 * GIB)


def test_v1_in_a_container_that_sees_only_its_subtree(root):
    files = {
        "cpu,cpuacct/inner/cpu.cfs_quota_us": 200000,
        "cpu,cpuacct/inner/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": V1_UNLIMITED,
        "memory/memory.usage_in_bytes": GIB,
        "memory/memory.stat": f"hierarchical_memory_limit {4 * GIB}",
    }
    machine = read_machine(write_cgroup_v1(root, files, "/docker/1f/inner", mounted="/docker/1f"))
    assert (machine.usable_threads, machine.available_memory) == (2, 3 * GIB)


def test_a_subtree_whose_name_is_escaped_in_mountinfo(root):
    files = {"cpu,cpuacct/job/cpu.cfs_quota_us": 200, "cpu,cpuacct/job/cpu.cfs_period_us": 100}
    write_cgroup_v1(root, files, r"/lxc\x2d1 a.scope/job", mounted=r"/lxc\134x2d1\040a.scope")
    assert read_machine(root).usable_threads == 2


@pytest.mark.parametrize("group", ["/not/mounted", "/../../outside"])
def test_a_group_that_cannot_be_seen_falls_back_to_the_mount(root, group):
    write_cgroup_v2(root, {"cpu.max": "300000 100000"}, group)
    assert read_machine(root).usable_threads == 3
