"""What `torchrun` tells each process that it starts. It is read before torch is loaded."""

import os


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1
