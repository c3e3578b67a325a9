"""cgroup limits, read from a mock of /proc/self and of the cgroup file system."""

import pytest

from flexqp._util.system_memory import read_cgroup_limits

V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("membership", "filesystem", "mount_root", "files", "expected"),
    [
        ("0::/", V2, "/", {"memory.max": 100}, 100),
        ("0::/", V2, "/", {"memory.max": "max"}, None),
        ("0::/a/b", V2, "/", {"a/memory.max": 100, "a/b/memory.max": "max", "c/memory.max": 1}, 100),
        ("0::/a/b", V2, "/", {"a/memory.max": 100, "a/b/memory.max": 50}, 50),
        ("5:cpu:/c\n4:memory:/a/b\n0::/", V1, "/", {"a/memory.limit_in_bytes": 70, "c/memory.limit_in_bytes": 1}, 70),
        ("4:cpu,memory:/docker/id/job", V1, "/docker/id", {"job/memory.limit_in_bytes": 60}, 60),
        ("4:memory:/outside", V1, "/docker/id", {"memory.limit_in_bytes": 80}, 80),
    ],
)
def test_the_smallest_limit_on_the_path_applies(tmp_path, membership, filesystem, mount_root, files, expected):
    mount_point = tmp_path / "mount"
    for name, limit in files.items():
        (mount_point / name).parent.mkdir(parents=True, exist_ok=True)
        (mount_point / name).write_text(f"{limit}\n")
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    (tmp_path / "mountinfo").write_text(
        f"20 1 8:1 / / rw - ext4 /dev/sda rw\n36 20 0:33 {mount_root} {mount_point} rw shared:9 - {filesystem}\n"
    )
    assert min(read_cgroup_limits(tmp_path), default=None) == expected


def test_a_system_without_cgroups(tmp_path):
    assert list(read_cgroup_limits(tmp_path)) == []
