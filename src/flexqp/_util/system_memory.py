"""The amount of memory that this process may use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_LIMIT_FILES = {"cgroup": "memory.limit_in_bytes", "cgroup2": "memory.max"}


def get_memory_limit() -> int | None:
    """Return the smaller of the physical memory and the cgroup limit in bytes, or None if neither is known."""
    limits = list(read_cgroup_limits(Path("/proc/self")))
    with contextlib.suppress(AttributeError, ValueError):  # Windows has no `sysconf`.
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limits, default=None)


def read_cgroup_limits(process_directory: Path) -> Iterator[int]:
    """Yield the memory limit of a process's cgroup and of each visible ancestor, under cgroup v1 and v2."""
    try:
        memberships = os.fsdecode((process_directory / "cgroup").read_bytes()).splitlines()
        mounts = os.fsdecode((process_directory / "mountinfo").read_bytes()).splitlines()
    except OSError:
        return
    cgroup_paths = {}
    for membership in memberships:
        controllers, _, cgroup_path = membership.partition(":")[2].partition(":")
        if not controllers or "memory" in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(cgroup_path)
    for mount in mounts:
        location, _, description = mount.partition(" - ")
        filesystem = description.partition(" ")[0]
        if filesystem not in cgroup_paths:
            continue
        mount_root, mount_point = location.split()[3:5]
        # A container may mount only its own subtree of the hierarchy.
        path = cgroup_paths[filesystem]
        relative_path = path.relative_to(mount_root) if path.is_relative_to(mount_root) else PurePosixPath()
        for directory in (relative_path, *relative_path.parents):
            with contextlib.suppress(OSError, ValueError):  # The file is absent, or contains "max".
                yield int(Path(mount_point, directory, _LIMIT_FILES[filesystem]).read_text())
