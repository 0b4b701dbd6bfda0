import pytest

from runtime.machine import read_machine
from support.machine_tree import GIB, write_machine


@pytest.fixture
def machine(tmp_path):
    return lambda *args, **options: read_machine(write_machine(tmp_path, *args, **options))


def sizes(teams):
    return [len(team.workers) for team in teams]


def cpus(team):
    return sorted({cpu for worker in team.workers for cpu in worker})


def test_one_node_needs_no_binding(machine):
    (team,) = machine([3]).plan_teams(None)
    assert (team.node, team.workers, team.available_memory) == (None, [[0], [1], [2]], 16 * GIB)


@pytest.mark.parametrize("nodes", [2, 4, 8])
def test_each_node_gets_a_team_pinned_to_its_cores(machine, nodes):
    teams = machine([2] * nodes).plan_teams(None)
    assert [team.node for team in teams] == list(range(nodes))
    assert [team.workers for team in teams] == [[[2 * n], [2 * n + 1]] for n in range(nodes)]


def test_node_ids_are_ordered_as_numbers(machine):
    assert [team.node for team in machine([1] * 12).plan_teams(None)] == list(range(12))


def test_a_core_with_two_hardware_threads_counts_once(machine):
    teams = machine([2, 2], smt=2).plan_teams(None)
    assert [team.workers for team in teams] == [[[0, 4], [1, 5]], [[2, 6], [3, 7]]]


def test_extra_threads_go_to_cores_with_a_spare_hardware_thread(machine):
    (team,) = machine([2], smt=2, affinity="0-1,3").plan_teams(3)
    assert team.workers == [[0], [1, 3], [1, 3]]


def test_a_team_with_cores_to_spare_floats_within_its_node(machine):
    teams = machine([4, 4]).plan_teams(5)
    assert [team.workers for team in teams] == [[[0, 1, 2, 3]] * 3, [[4, 5, 6, 7]] * 2]


def test_more_threads_than_cpus_float_within_their_node(machine):
    two_nodes = machine([2, 2])
    assert two_nodes.usable_threads == 4
    assert [team.workers for team in two_nodes.plan_teams(6)] == [[[0, 1]] * 3, [[2, 3]] * 3]


@pytest.mark.parametrize(
    ("threads", "expected"),
    [(None, [2, 6]), (4, [2, 2]), (7, [2, 5]), (10, [4, 6]), (16, [4, 12]), (32, [8, 24])],
)
def test_uneven_nodes_fill_cores_before_sharing_them(machine, threads, expected):
    assert sizes(machine([2, 6], smt=2).plan_teams(threads)) == expected


def test_one_allowed_cpu(machine):
    (team,) = machine([4, 4], smt=2, affinity="13").plan_teams(None)
    assert (team.node, team.workers) == (1, [[13]])


def test_a_node_without_memory_joins_the_nearest(machine):
    sockets = machine(
        [2] * 4, free=[8, 0, 0, 8], distance=lambda a, b: 12 if a // 2 == b // 2 else 32
    )
    teams = sockets.plan_teams(None)
    assert [(team.node, cpus(team)) for team in teams] == [(0, [0, 1, 2, 3]), (3, [4, 5, 6, 7])]


def test_a_node_without_cpus_adds_memory_but_no_team(machine):
    expanded = machine([2, 0, 2], free=[8, 64, 4])
    teams = expanded.plan_teams(None)
    assert [(team.node, team.available_memory) for team in teams] == [(0, 8 * GIB), (2, 4 * GIB)]
    assert expanded.available_memory == 76 * GIB


def test_a_cpuset_limits_cpus_and_memory(machine):
    confined = machine([4] * 4, affinity="5-6,8,12", mems="1-2", distance=lambda a, b: 30 - b)
    teams = confined.plan_teams(None)
    assert [(team.node, team.workers) for team in teams] == [(1, [[5], [6]]), (2, [[8], [12]])]
    assert confined.available_memory == 32 * GIB


def test_a_node_counts_its_page_cache_as_available(machine):
    teams = machine([1, 1], free=[1, 6], cache=[12, 0]).plan_teams(None)
    assert [team.available_memory for team in teams] == [13 * GIB, 6 * GIB]


def test_one_team_over_all_nodes_is_unbound(machine):
    (team,) = machine([2, 2]).plan_teams(None, max_teams=1)
    assert (team.node, team.workers) == (None, [[0], [1], [2], [3]])
    assert team.available_memory == 32 * GIB


def test_fewer_teams_than_nodes_span_the_nearest_nodes(machine):
    interleaved = machine([1] * 4, distance=lambda a, b: 12 if a % 2 == b % 2 else 32)
    teams = interleaved.plan_teams(None, max_teams=2)
    assert [(team.node, cpus(team)) for team in teams] == [(None, [0, 2]), (None, [1, 3])]


@pytest.mark.parametrize("max_teams", [None, 1, 3, 8, 20])
@pytest.mark.parametrize("threads", [1, 2, 5, 16, 41])
def test_every_thread_is_placed_and_teams_share_no_cpu(machine, threads, max_teams):
    teams = machine([2] * 8).plan_teams(threads, max_teams)
    assert len(teams) == min(8, threads, max_teams or 8)
    assert sum(sizes(teams)) == threads
    assert min(sizes(teams)) >= 1
    assert sorted(cpu for team in teams for cpu in cpus(team)) == list(range(16))


@pytest.mark.parametrize(("threads", "max_teams"), [(0, None), (-1, None), (10**9, None), (2, 0)])
def test_impossible_counts_are_refused(machine, threads, max_teams):
    with pytest.raises(ValueError, match="must be"):
        machine([2]).plan_teams(threads, max_teams)
