"""The shared memory through which Triton passes prompts and replies to a Python model."""

from pathlib import Path


def make_shared_memory_private() -> None:
    """Triton creates a model's region with mode 0644, whatever the umask.

    jackstay's launcher prevents that. This is for a Triton that was started in another way.
    """
    # Triton runs its stub as `STUB MODEL_FILE REGION_NAME ...`.
    region_name = Path("/proc/self/cmdline").read_bytes().split(b"\0")[2].decode()
    Path("/dev/shm", region_name.lstrip("/")).chmod(0o600)
