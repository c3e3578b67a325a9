"""The processors and operating systems that an export can be compiled for."""

import sys
from typing import NamedTuple

from llvmlite import binding

HOST = "host"

# For each target, its triple and its CPUs, of which the first is the default. LLVM aborts on some unknown CPU names.
_CROSS_TARGETS = {
    "x86_64-linux": (
        "x86_64-unknown-linux-gnu",
        "x86-64 x86-64-v2 x86-64-v3 x86-64-v4 silvermont goldmont tremont gracemont haswell skylake skylake-avx512 "
        "icelake-client tigerlake alderlake meteorlake sapphirerapids znver1 znver2 znver3 znver4 znver5".split(),
    ),
    "aarch64-linux": (
        "aarch64-unknown-linux-gnu",
        "generic cortex-a35 cortex-a53 cortex-a55 cortex-a57 cortex-a72 cortex-a73 cortex-a75 cortex-a76 cortex-a77 "
        "cortex-a78 cortex-a78ae carmel neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2 apple-m1".split(),
    ),
}
TARGET_NAMES = (HOST, *_CROSS_TARGETS)


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str = ""

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    def create_machine(self) -> binding.TargetMachine:
        """Return a generator of position-independent code, which fits both executables and shared libraries."""
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        llvm_target = binding.Target.from_triple(self.triple)
        return llvm_target.create_target_machine(self.cpu, self.features, opt=3, reloc="pic", codemodel="small")


def resolve_target(name: str | None, cpu: str | None) -> Target:
    """Return the target `name`, or the host for None. Raises ValueError if `name` or `cpu` is unknown."""
    if name is not None and name not in TARGET_NAMES:
        raise ValueError(f"target is {name!r}, but must be one of {', '.join(TARGET_NAMES)}.")
    if sys.maxsize < 2**63 - 1:
        raise ValueError("Export needs a 64-bit Python, because the kernels are compiled for its pointer size.")
    if name is None or name == HOST:
        host = Target(binding.get_process_triple(), binding.get_host_cpu_name())
        if cpu is None:
            return host._replace(features=binding.get_host_cpu_features().flatten())
        name, triple, cpus = HOST, host.triple, _CROSS_TARGETS.get(f"{host.architecture}-linux", ("", [host.cpu]))[1]
    else:
        triple, cpus = _CROSS_TARGETS[name]
    if cpu is not None and cpu not in cpus:
        raise ValueError(f"cpu is {cpu!r}, but for the target {name} it must be one of {', '.join(cpus)}.")
    return Target(triple, cpu or cpus[0])
