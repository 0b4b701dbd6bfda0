"""Writes the `proc` and `sys` files of an imaginary machine, for `read_machine(root)`."""

GIB = 1 << 30


def write_files(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    return root


def write_machine(
    root, cores=(4,), *, smt=1, free=None, cache=None, affinity=None, mems=None, distance=None
):
    """One node per entry of `cores`; `free` and `cache` are GiB per node (16 and 0 by default).

    CPUs are numbered as Linux does on x86: every core's first thread, then the second ones.
    `affinity` and `mems` are lists in the kernel's notation, and `distance` is a function of
    two node ids. A node with neither free nor cached memory has none at all.
    """
    nodes = range(len(cores))
    free = free or [16 for _ in nodes]
    cache = cache or [0 for _ in nodes]
    distance = distance or (lambda a, b: 21)
    total = sum(cores)
    every_cpu = f"0-{total * smt - 1}"
    files = {
        "proc/self/status": (
            f"Name:\tpython\nCpus_allowed_list:\t{affinity or every_cpu}\n"
            f"Mems_allowed_list:\t{mems or f'0-{len(cores) - 1}'}"
        ),
        "proc/meminfo": f"MemAvailable:   {_kib(sum(free) + sum(cache))} kB",
        "sys/devices/system/cpu/online": every_cpu,
    }
    for cpu in range(total * smt):
        siblings = ",".join(str(cpu % total + thread * total) for thread in range(smt))
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
    for node in nodes:
        folder = f"sys/devices/system/node/node{node}"
        starts = [sum(cores[:node]) + thread * total for thread in range(smt) if cores[node]]
        files[f"{folder}/cpulist"] = ",".join(f"{at}-{at + cores[node] - 1}" for at in starts)
        files[f"{folder}/distance"] = " ".join(
            str(10 if other == node else distance(node, other)) for other in nodes
        )
        sizes = {
            "MemTotal": 2 * (free[node] + cache[node]),
            "MemFree": free[node],
            "Active(file)": cache[node] / 4,
            "Inactive(file)": cache[node] * 3 / 4,
        }
        files[f"{folder}/meminfo"] = "\n".join(
            f"Node {node} {name}:   {_kib(size)} kB" for name, size in sizes.items()
        )
    return write_files(root, files)


def write_cgroup_v2(root, files, group="/"):
    """Puts the process in `group`. The names in `files` are relative to the mount point."""
    mount = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
    write_files(root / "sys/fs/cgroup", files)
    return write_files(root, {"proc/self/cgroup": f"0::{group}", "proc/self/mountinfo": mount})


def write_cgroup_v1(root, files, group="/", mounted="/"):
    """The same under `cpu,cpuacct/` and `memory/`, of which the subtree `mounted` is visible."""
    hierarchies = ("cpuset", "cpu,cpuacct", "memory")
    mounts = [
        f"31 24 0:27 {mounted} /sys/fs/cgroup/{name} rw - cgroup cgroup rw,{name}"
        for name in hierarchies
    ]
    mounts.append("34 24 0:30 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw")
    groups = [f"{index}:{name}:{group}" for index, name in enumerate(hierarchies, 1)] + ["0::/"]
    write_files(root / "sys/fs/cgroup", files)
    return write_files(
        root, {"proc/self/cgroup": "\n".join(groups), "proc/self/mountinfo": "\n".join(mounts)}
    )


def _kib(gib):
    return int(gib * GIB) // 1024
