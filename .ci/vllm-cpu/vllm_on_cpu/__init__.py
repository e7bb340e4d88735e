"""vLLM calls this while it is being imported, so the platform itself is in another module."""


def platform_name() -> str:
    return "vllm_on_cpu.platform.TestCpuPlatform"
