import pytest

from d2_syncbn.core.memory import host

GIB = 2**30
MACHINE = {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:   8388608 kB\nSwapFree: 1048576 kB\n"}


def files_of(folder, names, limit, usage, cache):
    values = limit, usage, f"active_file 7\n{names[2]} {cache}\n"
    return {f"sys/fs/cgroup/{folder}/{n}": v for n, v in zip((*names[:2], "memory.stat"), values)}


V2 = ("memory.max", "memory.current", "inactive_file")
V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


@pytest.mark.parametrize(
    "group, files, expected",
    [
        ("0::/", {}, 9),
        ("0::/", files_of("", V2, 4 * GIB, 3 * GIB, GIB), 2),
        ("0::/job/step", files_of("job/step", V2, "max", 0, 0) | files_of("job", V2, GIB, 0, 0), 1),
        ("5:cpu:/x\n4:memory:/docker/abc", files_of("memory", V1, 6 * GIB, 3 * GIB, 0), 3),
    ],
    ids=["no limit", "docker", "slurm", "version 1"],
)
def test_a_containers_limit_counts(tmp_path, group, files, expected):
    for name, content in (MACHINE | files | {"proc/self/cgroup": group}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert host.available(tmp_path) == expected * GIB
